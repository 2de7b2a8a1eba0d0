#include "server/run.h"

#include <signal.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "server/check_model.h"
#include "server/hub/resolve.h"
#include "server/log/log.h"
#include "server/server.h"

namespace nibble {
namespace {

// For the ports to close. A step that hangs, or the compiling of a format, cannot be interrupted.
constexpr std::chrono::seconds kExitPatience(3);

// Why the server stops. The first reason wins.
class StopRequest {
 public:
  void Set(const absl::Status& reason) {
    std::call_once(once_, [&] { reason_.set_value(reason); });
  }
  absl::Status Wait() { return future_.get(); }

  // Also set by a fault that comes after a signal.
  std::atomic<bool> failed = false;

  // Whether there are calls to end in good order. If not, a signal ends the process on the spot.
  std::atomic<bool> serving = false;

 private:
  std::once_flag once_;
  std::promise<absl::Status> reason_;
  std::future<absl::Status> future_ = reason_.get_future();
};

// Call before any other thread starts, so that all of them leave the signals to this one.
void WatchSignals(std::shared_ptr<StopRequest> stop) {
  signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals, stop = std::move(stop)] {
    for (int received = 0; sigwait(&signals, &received) == 0;) {
      // Neither a download nor a load can be interrupted, and neither has anything to save.
      if (!stop->serving.exchange(false)) std::_Exit(stop->failed ? 1 : 0);
      stop->Set(absl::OkStatus());
    }
  }).detach();
}

void AnnouncePorts(const Server& server, const GuardOptions& guard) {
  LogEvent("listening")
      .Word("grpc", server.grpc_address().ToString())
      .Word("http", server.http_address().ToString())
      .Write(LogEvent::kInfo);
  for (const ListenAddress& address : {server.grpc_address(), server.http_address()}) {
    if (address.IsLoopback() || guard.authenticates()) continue;
    spdlog::warn("Anyone who can reach {} can use the model; --api-key-file would ask for a key",
                 address.ToString());
  }
}

void ExitSoon(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(kExitPatience);
    std::_Exit(status);
  }).detach();
}

// The exit status, or why the server could not start.
absl::StatusOr<int> Run(Flags flags, const ModelLoader& load_model) {
  const auto started_at = std::chrono::steady_clock::now();
  SetUpLogging(flags.log_level, flags.log_format == "json");
  setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);  // We report its failures ourselves, once.
  LogEvent("starting").Word("version", NIBBLE_VERSION).Write(LogEvent::kInfo);
  const auto stop = std::make_shared<StopRequest>();
  WatchSignals(stop);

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
  stop->serving = true;
  server->Serve(std::move(model));
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started_at;
  spdlog::info(
      "ready in {:.2f} s: model={} device={} max_context={} kv_cache_tokens={} "
      "max_running={}",
      taken.count(), Quoted(flags.server.model_name), Quoted(device), capacity.max_context,
      capacity.CacheTokens(), capacity.slots);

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
  SetUpLogging(flags.log_level, flags.log_format == "json");
  const absl::StatusOr<std::string> report = CheckModel(flags);
  if (report.ok()) return std::fputs(report->c_str(), stdout) < 0;
  spdlog::error("{}", std::string(report.status().message()));
  std::fputs(FailedCheckReport(report.status()).c_str(), stdout);
  return 1;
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
  if (flags->check) return Check(*flags);
  const absl::StatusOr<int> status = Run(*std::move(flags), load_model);
  if (!status.ok()) spdlog::error("{}", std::string(status.status().message()));
  return status.value_or(1);
}

}  // namespace nibble
