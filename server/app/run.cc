#include "server/app/run.h"

#include <signal.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "base/sampling_fields.h"
#include "server/app/check_model.h"
#include "server/app/server.h"
#include "server/hub/resolve.h"
#include "server/log/log.h"
#include "server/log/log_queue.h"

namespace nibble {
namespace {

// How long the destructors may take. They can hang, since neither a step nor the compiling of a
// format can be interrupted.
constexpr std::chrono::seconds kExitTimeout(3);

// Why the server stops. The first reason wins.
class StopRequest {
 public:
  void Set(const absl::Status& reason) {
    std::call_once(once_, [&] { reason_.set_value(reason); });
  }
  absl::Status Wait() { return future_.get(); }

  // Whether the device failed, even if that came after a signal.
  std::atomic<bool> failed = false;

  // Whether there are calls to end in good order. If not, a signal ends the process on the spot.
  std::atomic<bool> serving = false;

 private:
  std::once_flag once_;
  std::promise<absl::Status> reason_;
  std::future<absl::Status> future_ = reason_.get_future();
};

// Ends the process without running destructors.
[[noreturn]] void ExitNow(int status) {
  FlushLog();
  std::_Exit(status);
}

// Call before any other thread starts, so that every thread inherits the mask.
sigset_t BlockSignals() {
  signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void WatchSignals(const sigset_t& signals, std::shared_ptr<StopRequest> stop,
                  const GuardOptions& guard) {
  std::thread([signals, stop = std::move(stop), reload_request = guard.reload_request] {
    for (int received = 0; sigwait(&signals, &received) == 0;) {
      if (received == SIGHUP) {
        spdlog::info("SIGHUP: reloading the keys and certificates, if there are any");
        *reload_request = true;
        continue;
      }
      // Neither a download nor a load can be interrupted, and neither has anything to save.
      if (!stop->serving.exchange(false)) ExitNow(stop->failed ? 1 : 0);
      stop->Set(absl::OkStatus());
    }
  }).detach();
}

void LogWarnings(const Flags& flags) {
  for (const std::string& warning : flags.warnings) spdlog::warn("{}", warning);
}

void AnnouncePorts(const Server& server, const GuardOptions& guard) {
  LogEvent("listening")
      .Word("grpc", server.grpc_address().ToString())
      .Word("http", server.http_address().ToString())
      .Write(LogEvent::kInfo);
  if (!guard.api_key.empty()) spdlog::info("Callers need an API key, and NIBBLE_API_KEY is one");
  for (const ListenAddress& address : {server.grpc_address(), server.http_address()}) {
    if (address.IsLoopback() || guard.authenticates()) continue;
    spdlog::warn("Anyone who can reach {} can use the model; --api-key-file would ask for a key",
                 address.ToString());
  }
}

// The page's address. A browser cannot open the wildcard that stands for every interface.
std::string PageUrl(ListenAddress address, const GuardOptions& guard) {
  if (address.host == "0.0.0.0" || address.host == "::") address.host = "127.0.0.1";
  return absl::StrCat(guard.tls_cert.empty() ? "http://" : "https://", address.ToString(), "/");
}

// How the model's answers are read, and how a request that sets nothing is sampled. The sampling
// fields that it leaves out have no effect.
std::string DescribeDefaults(const ServedModel& model) {
  const std::string_view dialect =
      model.chat_template.ok() ? (*model.chat_template)->dialect(/*with_tools=*/true).name : "none";
  std::string text = absl::StrCat("chat_dialect=", Text(dialect));
  SamplingOverrides sampling = model.config.sampling;
  sampling.temperature = sampling.temperature.value_or(1);
  ForEachSamplingField([&](const auto& field, auto member) {
    if (member(sampling)) absl::StrAppend(&text, " ", Text(field.name), "=", *member(sampling));
  });
  return text;
}

void ExitSoon(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(kExitTimeout);
    ExitNow(status);
  }).detach();
}

// The exit status, or why the server could not start.
absl::StatusOr<int> Run(Flags flags, const ModelLoader& load_model) {
  const auto started_at = std::chrono::steady_clock::now();
  // gRPC would write to standard error by itself, which can block. The server reports its failures.
  setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);
  const sigset_t signals = BlockSignals();
  SetUpLogging(flags.log);
  LogEvent("starting").Word("version", NIBBLE_VERSION).Write(LogEvent::kInfo);
  LogWarnings(flags);
  const auto stop = std::make_shared<StopRequest>();
  WatchSignals(signals, stop, flags.server.guard);

  if (flags.served_names.empty()) {
    flags.served_names.push_back(DefaultModelName(flags.model));
    RETURN_IF_ERROR(CheckServedName(flags.served_names.front()));
  }
  flags.server.model_name = flags.served_names.front();
  flags.server.on_failure = [stop](const absl::Status& failure) {
    stop->failed = true;
    stop->Set(failure);
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Open(flags.server));
  AnnouncePorts(*server, flags.server.guard);

  ASSIGN_OR_RETURN(ServedModel model, load_model(flags));
  const std::string device = model.backend->info().device;
  const Capacity capacity = model.backend->capacity();
  const std::string defaults = DescribeDefaults(model);
  stop->serving = true;
  server->Serve(std::move(model));
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started_at;
  spdlog::info(
      "ready in {:.2f} s: model={} device={} max_context={} kv_cache_tokens={} "
      "max_running={}",
      taken.count(), Quoted(flags.server.model_name), Quoted(device), capacity.max_context,
      capacity.CacheTokens(), capacity.slots);
  spdlog::info("serving {} {}", PageUrl(server->http_address(), flags.server.guard), defaults);

  if (const absl::Status reason = stop->Wait(); !reason.ok()) {
    spdlog::error("{}", std::string(reason.message()));
  } else {
    spdlog::info("shutting down, once the calls in flight have ended");
    if (!server->Drain())
      spdlog::warn("--drain-seconds has passed, so the last calls are cut short");
  }
  const int status = stop->failed ? 1 : 0;
  ExitSoon(status);
  return status;
}

int Check(const Flags& flags) {
  SetUpLogging(flags.log);
  LogWarnings(flags);
  const absl::StatusOr<std::string> report = CheckModel(flags);
  if (!report.ok()) spdlog::error("{}", std::string(report.status().message()));
  FlushLog();  // On a terminal, the log's lines must not land inside the report.
  if (report.ok()) return std::fputs(report->c_str(), stdout) < 0;
  std::fputs(FailedCheckReport(report.status()).c_str(), stdout);
  return 1;
}

// Returns `status` once the log has been written. If standard error is blocked it ends the process
// instead, because exit() would wait for that stream's lock.
int AfterTheLog(int status) {
  if (FlushLog()) return status;
  std::fflush(stdout);
  std::_Exit(status);
}

}  // namespace

int RunServer(int argc, char** argv, const ModelLoader& load_model) {
  absl::StatusOr<Flags> flags = ParseFlags({argv + 1, argv + argc});
  if (!flags.ok()) {
    std::fprintf(stderr, "nibble-server: %s; see --help\n",
                 std::string(flags.status().message()).c_str());
    return 2;
  }
  if (!flags->message.empty()) {
    std::fputs(flags->message.c_str(), stdout);
    return 0;
  }
  if (flags->check) return AfterTheLog(Check(*flags));
  const absl::StatusOr<int> status = Run(*std::move(flags), load_model);
  if (!status.ok()) spdlog::error("{}", std::string(status.status().message()));
  return AfterTheLog(status.value_or(1));
}

}  // namespace nibble
