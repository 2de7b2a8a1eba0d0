#include "server/guard/guard.h"

#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/json_file.h"
#include "base/periodic.h"
#include "server/guard/api_keys.h"
#include "server/guard/tls_settings.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kReloadPause(500);

// Files that change together. Their contents are compared, since a secret's volume swaps links.
class WatchedFiles {
 public:
  struct File {
    const char* flag;
    std::string path;
  };
  using Texts = std::vector<std::string>;
  using Apply = std::function<absl::Status(const Texts&)>;

  WatchedFiles(const char* name, std::vector<File> files, Apply apply)
      : name_(name), files_(std::move(files)), apply_(std::move(apply)) {}

  absl::Status Load() {
    tried_ = seen_ = Read();
    return tried_.ok() ? apply_(*tried_) : tried_.status();
  }

  // A change counts once it has been seen twice, so that a file may be half written.
  void Reload() {
    // Reading a pipe again would give nothing, or wait for ever.
    for (const File& file : files_) {
      std::error_code ignored;
      if (std::filesystem::is_other(file.path, ignored)) return;
    }
    const absl::StatusOr<Texts> before = std::exchange(seen_, Read());
    if (seen_ != before || seen_ == tried_) return;
    tried_ = seen_;
    const absl::Status status = tried_.ok() ? apply_(*tried_) : tried_.status();
    if (status.ok()) return spdlog::info("Reloaded the {}", name_);
    spdlog::warn("Keeping the earlier {}: {}", name_, std::string(status.message()));
  }

 private:
  absl::StatusOr<Texts> Read() const {
    Texts texts;
    for (const File& file : files_) {
      const absl::StatusOr<std::string> text = ReadWholeFile(file.path);
      RETURN_IF_ERROR(InContext(file.flag, text.status()));
      texts.emplace_back(absl::StripPrefix(*text, "\xEF\xBB\xBF"));
    }
    return texts;
  }

  const char* name_;
  std::vector<File> files_;
  Apply apply_;
  absl::StatusOr<Texts> seen_, tried_;
};

// A file without a name on any disk, whose whole content changes at once.
class MemoryFile {
 public:
  MemoryFile() = default;
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  absl::Status Replace(const std::string& text) {
    const int next = memfd_create("nibble-tls", MFD_CLOEXEC);
    const bool written = next >= 0 && write(next, text.data(), text.size()) == std::ssize(text);
    const int error = errno;
    if (written && descriptor_ < 0) {
      descriptor_ = next;
    } else if (next >= 0) {
      if (written) dup2(next, descriptor_);
      close(next);
    }
    if (written) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("cannot hold the TLS files: ", std::strerror(error)));
  }

  std::string path() const {
    return descriptor_ < 0 ? "" : absl::StrCat("/proc/self/fd/", descriptor_);
  }

 private:
  int descriptor_ = -1;
};

class FileGuard final : public Guard {
 public:
  explicit FileGuard(GuardOptions options) : options_(std::move(options)) {}

  absl::Status Start() {
    if (!options_.api_key_file.empty()) {
      watched_.emplace_back(
          "API keys", std::vector{WatchedFiles::File{"--api-key-file", options_.api_key_file}},
          std::bind_front(&FileGuard::SetKeys, this));
    }
    if (!options_.tls_cert.empty()) {
      std::vector<WatchedFiles::File> files = {{"--tls-cert", options_.tls_cert},
                                               {"--tls-key", options_.tls_key}};
      if (!options_.tls_client_ca.empty()) {
        files.push_back({"--tls-client-ca", options_.tls_client_ca});
      }
      watched_.emplace_back("TLS files", files, std::bind_front(&FileGuard::SetTls, this));
    }
    for (WatchedFiles& files : watched_) RETURN_IF_ERROR(files.Load());
    if (keys_ && keys_->empty()) return Invalid("--api-key-file holds no key");
    if (watched_.empty()) return absl::OkStatus();
    reloader_.emplace(kReloadPause, [this] {
      for (WatchedFiles& files : watched_) files.Reload();
    });
    return absl::OkStatus();
  }

  absl::Status Check(Caller& caller, std::string_view authorization) const override {
    if (!options_.tls_cert.empty() && !caller.encrypted) {
      return absl::UnauthenticatedError("this server needs TLS: use https");
    }
    if (!options_.tls_client_ca.empty() && !caller.certificate) {
      return absl::UnauthenticatedError("this server needs a client certificate");
    }
    if (options_.api_key_file.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(caller.key_line, Get(keys_)->Find(authorization));
    return absl::OkStatus();
  }

  std::shared_ptr<SSL_CTX> tls_context() const override { return Get(tls_context_); }
  TlsPaths tls_paths() const override { return {identity_.path(), client_authorities_.path()}; }

 private:
  template <class T>
  std::shared_ptr<T> Get(const std::shared_ptr<T>& member) const {
    const std::lock_guard lock(mutex_);
    return member;
  }

  absl::Status SetKeys(const WatchedFiles::Texts& texts) {
    absl::StatusOr<ApiKeys> keys = ApiKeys::Parse(texts[0]);
    RETURN_IF_ERROR(InContext("--api-key-file", keys.status()));
    const std::lock_guard lock(mutex_);
    if (keys_ && keys->empty())
      spdlog::warn("--api-key-file holds no key, so every call is refused");
    keys_ = std::make_shared<ApiKeys>(*std::move(keys));
    return absl::OkStatus();
  }

  absl::Status SetTls(const WatchedFiles::Texts& texts) {
    TlsTexts tls{.certificates = texts[0], .key = texts[1]};
    if (texts.size() > 2) tls.client_authorities = texts[2];
    ASSIGN_OR_RETURN(std::shared_ptr<SSL_CTX> context, MakeTlsContext(tls));
    RETURN_IF_ERROR(identity_.Replace(tls.certificates + "\n" + tls.key));
    if (tls.client_authorities) {
      RETURN_IF_ERROR(client_authorities_.Replace(*tls.client_authorities));
    }
    const std::lock_guard lock(mutex_);
    tls_context_ = std::move(context);
    return absl::OkStatus();
  }

  const GuardOptions options_;
  MemoryFile identity_, client_authorities_;
  mutable std::mutex mutex_;
  std::shared_ptr<const ApiKeys> keys_;
  std::shared_ptr<SSL_CTX> tls_context_;
  std::vector<WatchedFiles> watched_;
  std::optional<Periodic> reloader_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Guard>> Guard::Open(const GuardOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return Invalid("--tls-cert and --tls-key need each other");
  }
  if (options.tls_cert.empty() && !options.tls_client_ca.empty()) {
    return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
  }
  auto guard = std::make_unique<FileGuard>(options);
  RETURN_IF_ERROR(guard->Start());
  return guard;
}

}  // namespace nibble
