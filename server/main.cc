// nibble-server: opens the ports, loads the model, and serves until a signal or a device fault.
#include <signal.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "server/flags.h"
#include "server/generation/request_log.h"
#include "server/hub/resolve.h"
#include "server/load_model.h"
#include "server/server.h"

namespace nibble {
namespace {

// Why the server stops. The first reason wins.
class StopRequest {
 public:
  void Set(const absl::Status& reason) {
    std::call_once(once_, [&] { reason_.set_value(reason); });
  }
  absl::Status Wait() { return future_.get(); }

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
      if (!stop->serving.exchange(false)) std::_Exit(0);
      stop->Set(absl::OkStatus());
    }
  }).detach();
}

void SetUpLogging(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("nibble"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %^%l%$ %v", spdlog::pattern_time_type::utc);
  spdlog::set_level(spdlog::level::from_str(level));
  // We report gRPC's failures ourselves, once.
  setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);
}

absl::Status Run(Flags flags) {
  const auto started_at = std::chrono::steady_clock::now();
  SetUpLogging(flags.log_level);
  const auto stop = std::make_shared<StopRequest>();
  WatchSignals(stop);

  if (flags.served_names.empty()) {
    flags.served_names.push_back(DefaultModelName(flags.model));
    RETURN_IF_ERROR(CheckServedName(flags.served_names.front()));
  }
  flags.server.model_name = flags.served_names.front();
  flags.server.on_failure = [stop](const absl::Status& failure) { stop->Set(failure); };
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Open(flags.server));
  spdlog::info("listening grpc={} http={}", server->grpc_address().ToString(),
               server->http_address().ToString());

  ASSIGN_OR_RETURN(ServedModel model, LoadModel(flags));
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

  RETURN_IF_ERROR(stop->Wait());
  spdlog::info("shutting down");
  return absl::OkStatus();
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  absl::StatusOr<nibble::Flags> flags = nibble::ParseFlags({argv + 1, argv + argc});
  if (!flags.ok()) {
    std::fprintf(stderr, "nibble-server: %s; see --help\n",
                 std::string(flags.status().message()).c_str());
    return 2;
  }
  if (!flags->message.empty()) {
    std::fputs(flags->message.c_str(), stdout);
    return 0;
  }
  const absl::Status status = nibble::Run(*std::move(flags));
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  return status.ok() ? 0 : 1;
}
