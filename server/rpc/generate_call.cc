#include "server/rpc/generate_call.h"

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/generation/limits.h"
#include "server/log/log.h"
#include "server/rpc/callers.h"
#include "server/rpc/messages.h"
#include "server/rpc/read_deadline.h"
#include "server/rpc/whole_answer.h"
#include "server/rpc/wire.h"

namespace nibble {
namespace {

absl::Status CallerLeft() {
  return LoggableError(absl::StatusCode::kCancelled,
                       "the caller cancelled, went away or ran out of time");
}

// The base of the unary and the streaming call. Events come from gRPC's threads, the text stage and
// the tokenizing pool, and each only calls Wake. Wake acts as a strand: one thread at a time runs
// Advance, and no lock is held. So a call's state needs no lock, and gRPC is never entered with
// one.
template <class Reactor>
class GenerateCall : public Reactor, public std::enable_shared_from_this<GenerateCall<Reactor>> {
 public:
  void Start(Generator& generator, const Guard& guard, const grpc::CallbackServerContext& context,
             const grpc::ByteBuffer& bytes) {
    self_ = this->shared_from_this();
    auto generation = StartGeneration(generator, guard, context, bytes);
    // Nothing has been written, so a refusal is a Trailers-Only response, which clients may retry.
    if (!generation.ok()) return FinishCall(generation.status());
    generation_ = *std::move(generation);
    AdvanceUntilIdle();
  }

  void OnCancel() final {
    cancelled_ = true;
    Wake();
  }

  void OnDone() override { const auto last_owner = std::move(self_); }

 protected:
  // Does whatever the call can do now. It is not called after FinishCall.
  virtual void Advance() = 0;

  void Wake() {
    if (wakes_.fetch_add(1) == 0) AdvanceUntilIdle();
  }

  void FinishCall(const absl::Status& status) {
    finished_ = true;
    this->Finish(ToGrpc(status));
  }

  Generation& generation() { return *generation_; }
  bool cancelled() const { return cancelled_; }
  // Returns whether this is the last delta of the last choice. Call it once for each delta.
  bool EndsAnswer(const Delta& delta) { return delta.completion && --open_choices_ == 0; }

 private:
  absl::StatusOr<std::shared_ptr<Generation>> StartGeneration(
      Generator& generator, const Guard& guard, const grpc::CallbackServerContext& context,
      const grpc::ByteBuffer& bytes) {
    Caller caller;
    if (const absl::Status verdict = Authenticate(guard, context, caller); !verdict.ok()) {
      return generator.Refuse(caller, "", verdict);
    }
    // Each of gRPC's threads may be parsing at once, so a large parse is charged to the queue too.
    InFlightLimiter::Permit parsing;
    const auto reserve = [&](int64_t memory_bytes) -> absl::Status {
      ASSIGN_OR_RETURN(parsing, generator.ReserveForParsing(memory_bytes));
      return absl::OkStatus();
    };
    v1::GenerateRequest message;
    if (const absl::Status parsed = Parse(bytes, message, reserve); !parsed.ok()) {
      // Without bytes there was no request to count: the call ended before its message arrived.
      return bytes.Valid() ? generator.Refuse(caller, "", parsed) : parsed;
    }
    auto request = FromMessage(message);
    if (!request.ok()) return generator.Refuse(caller, message.request_id(), request.status());
    request->caller = std::move(caller);
    open_choices_ = request->n;
    parsing.reset();
    return generator.Start(*std::move(request), static_cast<int64_t>(bytes.Length()),
                           [weak = this->weak_from_this()] {
                             if (const auto call = weak.lock()) call->Wake();
                           });
  }

  // Runs Advance again and again, until no Wake has arrived during a run.
  void AdvanceUntilIdle() {
    int wakes = wakes_.load();
    do {
      if (!finished_) Advance();
      wakes = wakes_.fetch_sub(wakes) - wakes;
    } while (wakes > 0);
  }

  std::shared_ptr<GenerateCall> self_;  // Keeps the call alive for gRPC, until OnDone.
  std::shared_ptr<Generation> generation_;
  std::atomic<int> wakes_ = 1;  // Wakes that still need an Advance. Start counts as one.
  std::atomic<bool> cancelled_ = false;
  int open_choices_ = 0;
  bool finished_ = false;
};

class UnaryCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(Generator& generator, grpc::CallbackServerContext& context, grpc::ByteBuffer& response)
      : context_(context),
        response_(response),
        read_timeout_(generator.limits().stall_timeout),
        charge_(generator.answer_budget()) {}

  void OnDone() override {
    read_deadline_.reset();
    GenerateCall::OnDone();
  }

 private:
  void Advance() override {
    if (cancelled()) return Fail(CallerLeft());
    while (const std::optional<Delta> delta = generation().Take()) {
      if (const absl::Status fits = Append(*delta); !fits.ok()) return Fail(fits);
      if (EndsAnswer(*delta)) {
        response_ = Serialize(answer_.Take());
        read_deadline_.emplace(context_, read_timeout_);
        return FinishCall(generation().End(absl::OkStatus()));
      }
    }
    if (const auto result = generation().result()) Fail(*result);
  }

  absl::Status Append(const Delta& delta) {
    v1::GenerateResponse part = ToMessage(delta, generation().model());
    if (delta.completion) part.set_request_id(generation().request_id());
    answer_.Add(std::move(part));
    // Measuring the answer at every step would take quadratic time.
    if (answer_.bytes() > kMaxAnswerBytes) answer_.Measure();
    RETURN_IF_ERROR(CheckAnswerSize(
        answer_.bytes(), "call GenerateStream, or ask for fewer choices or top_logprobs"));
    return charge_.TrySet(answer_.bytes());
  }

  void Fail(const absl::Status& status) {
    answer_ = {};
    charge_.Set(0);
    FinishCall(generation().End(status));
  }

  grpc::CallbackServerContext& context_;
  grpc::ByteBuffer& response_;
  const std::chrono::milliseconds read_timeout_;
  AnswerBudget::Charge charge_;  // It lasts until the answer has been sent.
  WholeAnswer answer_;
  std::optional<ReadDeadline> read_deadline_;
};

class StreamCall final : public GenerateCall<grpc::ServerWriteReactor<grpc::ByteBuffer>> {
 public:
  StreamCall(Generator& generator, grpc::CallbackServerContext& context)
      : context_(context), charge_(generator.answer_budget()) {}

  void OnWriteDone(bool ok) override {
    write_ = ok ? Write::kNone : Write::kFailed;
    Wake();
  }

 private:
  enum class Write { kNone, kOutstanding, kFailed };

  void Advance() override {
    const Write write = write_;
    if (write == Write::kOutstanding) return AdvanceDuringWrite();
    bytes_.Clear();
    charge_.Set(0);
    if (write == Write::kFailed) return FinishCall(generation().End(CallerLeft()));
    // Check for the end before cancellation, since a caller may hang up once it has the last delta.
    if (wrote_last_) return FinishCall(generation().End(absl::OkStatus()));
    if (cancelled()) return FinishCall(generation().End(CallerLeft()));

    if (const std::optional<Delta> delta = generation().Take()) {
      v1::GenerateResponse message = ToMessage(*delta, generation().model());
      message.set_request_id(generation().request_id());
      bytes_ = Serialize(message);
      charge_.Set(static_cast<int64_t>(bytes_.Length()));
      wrote_last_ = EndsAnswer(*delta);
      write_ = Write::kOutstanding;
      StartWrite(&bytes_);
    } else if (const auto result = generation().result()) {
      FinishCall(*result);
    }
  }

  void AdvanceDuringWrite() {
    if (cancelled()) {
      if (!wrote_last_) generation().End(CallerLeft()).IgnoreError();
      return;
    }
    // If the generation was cancelled for a stalled reader, reset the stream. A status would queue
    // behind the blocked write, but RST_STREAM does not.
    const std::optional<absl::Status> result = generation().result();
    if (result && absl::IsCancelled(*result)) context_.TryCancel();
  }

  grpc::CallbackServerContext& context_;
  grpc::ByteBuffer bytes_;  // The message that is being written.
  AnswerBudget::StreamCharge charge_;
  std::atomic<Write> write_ = Write::kNone;
  bool wrote_last_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartGenerate(Generator& generator, const Guard& guard,
                                        grpc::CallbackServerContext& context,
                                        const grpc::ByteBuffer& request,
                                        grpc::ByteBuffer& response) {
  const auto call = std::make_shared<UnaryCall>(generator, context, response);
  call->Start(generator, guard, context, request);
  return call.get();
}

grpc::ServerWriteReactor<grpc::ByteBuffer>* StartGenerateStream(
    Generator& generator, const Guard& guard, grpc::CallbackServerContext& context,
    const grpc::ByteBuffer& request) {
  const auto call = std::make_shared<StreamCall>(generator, context);
  call->Start(generator, guard, context, request);
  return call.get();
}

}  // namespace nibble
