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
#include "server/log/log.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kReloadPause(500);

// Files that change together. It compares their contents and not their times, because a Kubernetes
// secret volume updates them by swapping symbolic links.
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

  // Unless `forced`, it applies a change only once it has read the same contents twice, so that it
  // does not take a file that is half written.
  void Reload(bool forced) {
    // Reading a pipe again would give nothing, or wait for ever.
    for (const File& file : files_) {
      std::error_code ignored;
      if (std::filesystem::is_other(file.path, ignored)) return;
    }
    const absl::StatusOr<Texts> before = std::exchange(seen_, Read());
    if (!forced && (seen_ != before || seen_ == tried_)) return;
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

// A memfd whose whole content is replaced atomically, under a path that stays the same.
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
    absl::StatusOr<ApiKeys> variable = ApiKeys::Parse(options_.api_key);
    RETURN_IF_ERROR(InContext("NIBBLE_API_KEY", variable.status()));
    if (!options_.api_key.empty() && variable->empty()) {
      return Invalid("NIBBLE_API_KEY holds no key: it is blank, or starts with #");
    }
    variable_keys_ = *std::move(variable);
    PublishKeys({});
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
    if (!options_.api_key_file.empty() && file_keys_.empty()) {
      return Invalid("--api-key-file holds no key");
    }
    if (watched_.empty()) return absl::OkStatus();
    reloader_.emplace(kReloadPause, [this] {
      const bool forced = options_.reload_request->exchange(false);
      for (WatchedFiles& files : watched_) files.Reload(forced);
    });
    return absl::OkStatus();
  }

  absl::Status Check(Caller& caller, std::string_view authorization) const override {
    if (!options_.tls_cert.empty() && !caller.encrypted) {
      return LoggableError(absl::StatusCode::kUnauthenticated, "this server needs TLS: use https");
    }
    if (!options_.tls_client_ca.empty() && !caller.certificate) {
      return LoggableError(absl::StatusCode::kUnauthenticated,
                           "this server needs a client certificate");
    }
    if (!options_.needs_key()) return absl::OkStatus();
    ASSIGN_OR_RETURN(caller.key, Get(keys_)->Find(authorization));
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
    if (!keys.ok()) {
      PublishKeys(file_keys_.StillIn(texts[0]));
      return Invalid("--api-key-file: ", keys.status().message(),
                     ". Earlier keys that the file no longer holds are revoked");
    }
    const bool was_emptied = std::exchange(has_read_keys_, true) && keys->empty();
    PublishKeys(*std::move(keys));
    if (was_emptied) {
      spdlog::warn("--api-key-file holds no key, so every call is refused{}",
                   variable_keys_.empty() ? "" : " unless it has NIBBLE_API_KEY");
    }
    return absl::OkStatus();
  }

  void PublishKeys(ApiKeys file_keys) {
    file_keys_ = std::move(file_keys);
    auto all = std::make_shared<ApiKeys>(file_keys_.WithVariable(variable_keys_));
    const std::lock_guard lock(mutex_);
    keys_ = std::move(all);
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
  ApiKeys variable_keys_, file_keys_;
  bool has_read_keys_ = false;
  mutable std::mutex mutex_;
  std::shared_ptr<const ApiKeys> keys_;  // Those of the variable and of the file.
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
