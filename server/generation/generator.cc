#include "server/generation/generator.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/check.h"
#include "base/periodic.h"
#include "base/task_pool.h"
#include "server/generation/adapter_admission.h"
#include "server/generation/compiler_cache.h"
#include "server/generation/in_flight_limiter.h"
#include "server/generation/request_log.h"
#include "server/generation/request_memory.h"
#include "server/generation/text_stage.h"
#include "server/log/log.h"

namespace nibble {

namespace {

constexpr std::chrono::seconds kGpuMemoryPeriod(5);
constexpr std::chrono::milliseconds kDrainPollPeriod(10);

absl::Status Unavailable(LiteralText reason, std::string_view detail = "") {
  return LoggableError(absl::StatusCode::kUnavailable, reason, detail);
}

ServedModel WithCompilers(ServedModel model) {
  CompilerCache own;
  CompilerCache& compilers = model.adapter_folder ? model.adapter_folder->compilers() : own;
  compilers.Equip(model);
  for (ServedModel& other : model.others) compilers.Equip(other);
  return model;
}

absl::StatusOr<ValidRequest> ValidateAndSalt(bool shared_prefix_cache, GenerationRequest request,
                                             const ServedModel& model) {
  // A cache hit shows in cached_tokens and in the timings, so it would confirm a guess at another
  // caller's prompt. Every cache of callers' text is keyed by this salt.
  const std::string salt = shared_prefix_cache ? "" : request.caller.Identity() + "\n";
  ASSIGN_OR_RETURN(ValidRequest valid, Validate(std::move(request), model));
  valid.cache_salt.insert(0, salt);
  return valid;
}

void AddSeriesOf(const ServedModel& model, Metrics& metrics) {
  if (model.adapter != kNoAdapter) metrics.adapters().Of(model.names.front());
}

// The fields that a Generation's constructor reads.
GenerationRequest OutlineOf(const GenerationRequest& request) {
  return {.caller = request.caller,
          .request_id = request.request_id,
          .n = request.n,
          .logprobs = request.logprobs,
          .logprobs_of_text = request.logprobs_of_text,
          .prompt_logprobs = request.prompt_logprobs};
}

}  // namespace

// The parts that exist only once a model is loaded. Each member may use those above it.
struct Generator::Pipeline {
  Pipeline(ServedModel served, const GeneratorOptions& options, Metrics& metrics,
           AnswerBudget& answer_budget, std::function<void(const absl::Status&)> on_failure)
      : model(WithCompilers(std::move(served))),
        generations(max_requests(options), options.limits.max_in_flight_bytes),
        text_tasks(max_requests(options), options.limits.max_in_flight_bytes),
        text_stage(metrics, answer_budget,
                   std::min(options.limits.stall_timeout / 10, options.limits.keep_alive / 3),
                   std::move(on_failure)),
        engine(*model.backend,
               {.prefix_cache = options.prefix_cache,
                .paced_step_tokens = options.paced_step_tokens,
                .step_timeout = options.step_timeout},
               [this](EngineReport report) { text_stage.Post(std::move(report)); }),
        context{engine,        metrics,     answer_budget,  formats,
                large_formats, short_texts, options.limits, options.prefix_cache},
        short_texts(options.tokenizer_threads) {
    metrics.Describe(model.backend->info(), model.backend->capacity());
    AddSeriesOf(model, metrics);
    for (const ServedModel& other : model.others) AddSeriesOf(other, metrics);
    if (model.adapter_folder) {
      adapter_texts.emplace(options.tokenizer_threads);
      adapters.emplace(model, engine, metrics,
                       std::bind_front(ValidateAndSalt, options.shared_prefix_cache));
    }
    const auto measure = [this, &metrics] {
      if (const auto memory = model.backend->gpu_memory()) metrics.SetGpuMemory(*memory);
    };
    measure();
    memory_reader.emplace(kGpuMemoryPeriod, measure);
  }

  int64_t max_requests(const GeneratorOptions& options) const {
    return int64_t{model.backend->capacity().slots} + options.limits.max_waiting;
  }

  int64_t PeakBytesOf(int64_t parsed_bytes) const {
    return PeakBytes(parsed_bytes, model.backend->capacity().max_context);
  }

  TaskPool& PoolFor(int64_t bytes) {
    return bytes <= kMaxShortTextBytes ? short_texts : long_texts;
  }

  TaskPool& TextTaskPool(int64_t bytes) {
    return adapter_texts && bytes <= kMaxShortTextBytes ? *adapter_texts : PoolFor(bytes);
  }

  ServedModel model;
  InFlightLimiter generations;
  InFlightLimiter text_tasks;  // Tokenize and Detokenize, which must not crowd out generations.
  TextStage text_stage;
  Engine engine;

  Generation::Context context;
  std::optional<AdapterAdmission> adapters;  // With --lora-dir.
  // Output formats are compiled in `formats`. One that takes more than a moment moves to
  // `large_formats`, where it holds up only other large ones.
  TaskPool large_formats{1};
  TaskPool formats{2};
  TaskPool short_texts;
  TaskPool long_texts{1};  // One thread, which bounds their memory.
  // With --lora-dir a text task may wait for an adapter's files, which must hold up no generation.
  std::optional<TaskPool> adapter_texts;
  std::optional<Periodic> memory_reader;  // Polls the driver, so that a scrape never waits for it.
};

Generator::Generator(const GeneratorOptions& options, Metrics& metrics,
                     std::function<void(const absl::Status&)> on_failure)
    : options_(options),
      metrics_(metrics),
      on_failure_(std::move(on_failure)),
      answer_budget_(int64_t{options.limits.answer_mib} << 20),
      status_(Unavailable("the model is loading", "; try again later")) {}

Generator::~Generator() { Stop(); }

void Generator::Serve(ServedModel model) {
  const auto fail = [this](const absl::Status& failure) {
    const absl::Status reason =
        Unavailable("the device failed", absl::StrCat(": ", failure.message()));
    Close(reason);
    on_failure_(reason);
  };
  const std::lock_guard lock(mutex_);
  NIBBLE_CHECK(!pipeline_);
  pipeline_ =
      std::make_unique<Pipeline>(std::move(model), options_, metrics_, answer_budget_, fail);
  status_ = absl::OkStatus();
}

bool Generator::Drain(std::chrono::milliseconds timeout) {
  {
    const std::lock_guard lock(mutex_);
    if (!status_.ok()) return true;
    status_ = Unavailable("the server is shutting down", "; try another");
  }
  const SteadyTime deadline = std::chrono::steady_clock::now() + timeout;
  while (!pipeline_->text_stage.IsIdle() || !pipeline_->text_tasks.IsIdle()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(kDrainPollPeriod);
  }
  return true;
}

void Generator::Stop() {
  Close(Unavailable("the server is shutting down"));
  if (!pipeline_) return;
  pipeline_->engine.Stop();
  pipeline_->text_stage.Stop();
}

void Generator::Close(const absl::Status& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (!pipeline_ || std::exchange(closed_, true)) return;
    status_ = reason;
  }
  pipeline_->text_stage.EndAll(reason);
}

absl::Status Generator::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

absl::StatusOr<const ServedModel*> Generator::model() const {
  RETURN_IF_ERROR(status());
  return &pipeline_->model;
}

absl::StatusOr<std::shared_ptr<Generation>> Generator::Start(GenerationRequest request,
                                                             int64_t wire_bytes,
                                                             Generation::Wake wake) {
  const std::string request_id = request.request_id;
  const Caller caller = request.caller;
  const int64_t parsed_bytes = ParsedBytes(request, wire_bytes);
  auto generation = Accept(std::move(request), parsed_bytes, std::move(wake));
  if (!generation.ok()) return Refuse(caller, request_id, generation.status());
  return generation;
}

absl::StatusOr<std::shared_ptr<Generation>> Generator::Accept(GenerationRequest request,
                                                              int64_t parsed_bytes,
                                                              Generation::Wake wake) {
  ASSIGN_OR_RETURN(const ServedModel* served, model());
  RETURN_IF_ERROR(CheckOutline(request));
  const GenerationRequest outline = OutlineOf(request);
  TaskPool& pool = pipeline_->PoolFor(parsed_bytes);
  std::optional<AdapterAdmission>& adapters = pipeline_->adapters;
  if (adapters && served->FindFixed(request.model) == nullptr) {
    ASSIGN_OR_RETURN(auto generation, Register(outline, *served, parsed_bytes, std::move(wake)));
    adapters->Admit(std::move(request), generation, pool);
    return generation;
  }
  ASSIGN_OR_RETURN(const auto named, served->Find(request.model));
  ASSIGN_OR_RETURN(ValidRequest valid,
                   ValidateAndSalt(options_.shared_prefix_cache, std::move(request), *named));
  ASSIGN_OR_RETURN(auto generation, Register(outline, *named, parsed_bytes, std::move(wake)));
  generation->NameModel(named->names.front(), named->adapter != kNoAdapter);
  generation->Start(std::move(valid), pool);
  return generation;
}

absl::StatusOr<std::shared_ptr<Generation>> Generator::Register(const GenerationRequest& outline,
                                                                const ServedModel& model,
                                                                int64_t parsed_bytes,
                                                                Generation::Wake wake) {
  ASSIGN_OR_RETURN(
      InFlightLimiter::Permit permit,
      pipeline_->generations.TryAcquire(pipeline_->PeakBytesOf(parsed_bytes), outline.n));
  // Register the request under the lock, so that Close either refuses it or finds it.
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status_);
  const RequestId end = next_id_ + outline.n;
  auto generation = std::make_shared<Generation>(pipeline_->context, outline, model, next_id_,
                                                 std::move(permit), std::move(wake));
  while (next_id_ < end) pipeline_->text_stage.Add(next_id_++, generation);
  return generation;
}

absl::StatusOr<InFlightLimiter::Permit> Generator::ReserveForParsing(int64_t bytes) {
  RETURN_IF_ERROR(status());
  return pipeline_->generations.TryAcquire(bytes);
}

absl::Status Generator::CheckListFits(const GenerationRequest& settings,
                                      std::span<const int64_t> wire_bytes) {
  // Start gives the better message in these cases.
  if (!status().ok() || wire_bytes.size() < 2 || settings.n < 1 || settings.n > kMaxChoices) {
    return absl::OkStatus();
  }
  int64_t bytes = 0;
  for (const int64_t one : wire_bytes) bytes += pipeline_->PeakBytesOf(ParsedBytes(settings, one));
  const absl::Status fits =
      pipeline_->generations.CheckListFits(std::ssize(wire_bytes), bytes, settings.n);
  return fits.ok() ? fits : Refuse(settings.caller, settings.request_id, fits);
}

absl::Status Generator::Refuse(const Caller& caller, std::string_view request_id,
                               const absl::Status& status) {
  RecordEnd(metrics_, {request_id, caller, status});
  return status;
}

absl::Status Generator::PostTextTask(int64_t wire_bytes, TextTask task) {
  RETURN_IF_ERROR(status());
  ASSIGN_OR_RETURN(InFlightLimiter::Permit permit, pipeline_->text_tasks.TryAcquire(wire_bytes));
  pipeline_->TextTaskPool(wire_bytes)
      .Post([this, permit = std::move(permit), task = std::move(task)] {
        std::unique_lock lock(mutex_);
        const absl::Status status = closed_ ? status_ : absl::OkStatus();
        lock.unlock();
        if (status.ok()) return task(&pipeline_->model);
        task(status);
      });
  return absl::OkStatus();
}

}  // namespace nibble
