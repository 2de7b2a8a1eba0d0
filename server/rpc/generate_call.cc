#include "server/rpc/generate_call.h"

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/generation/limits.h"
#include "server/rpc/callers.h"
#include "server/rpc/messages.h"
#include "server/rpc/wire.h"

namespace nibble {
namespace {

absl::Status CallerLeft() {
  return absl::CancelledError("the caller cancelled, went away or ran out of time");
}

void Join(v1::GenerateResponse part, v1::GenerateResponse& choice) {
  // Merging would replace these.
  choice.mutable_text()->append(part.text());
  choice.mutable_reasoning()->append(part.reasoning());
  part.clear_text();
  part.clear_reasoning();
  part.clear_tool_call_deltas();  // Only a stream has them.
  choice.MergeFrom(part);
}

// What both calls share. Events come from gRPC's threads, the text stage and the tokenizing pool.
// Each only asks for Advance to run, which one thread at a time does and no lock is held for: so a
// call's state needs no lock, and gRPC is never entered with one.
template <class Reactor>
class Call : public Reactor, public std::enable_shared_from_this<Call<Reactor>> {
 public:
  void Start(Generator& generator, const Guard& guard, const grpc::CallbackServerContext& context,
             const grpc::ByteBuffer& bytes) {
    self_ = this->shared_from_this();
    auto generation = Admit(generator, guard, context, bytes);
    // Nothing has been written, so a refusal is a response of trailers alone, which may be retried.
    if (!generation.ok()) return FinishCall(generation.status());
    generation_ = *std::move(generation);
    Drain();
  }

  void OnCancel() final {
    cancelled_ = true;
    Wake();
  }

  void OnDone() final { const auto last_owner = std::move(self_); }

 protected:
  // Does whatever the call can do now. It is not called after FinishCall.
  virtual void Advance() = 0;

  void Wake() {
    if (wakes_.fetch_add(1) == 0) Drain();
  }

  void FinishCall(const absl::Status& status) {
    finished_ = true;
    this->Finish(ToGrpc(status));
  }

  Generation& generation() { return *generation_; }
  bool cancelled() const { return cancelled_; }
  // Call once for each delta. True for the last one of the last choice.
  bool EndsAnswer(const Delta& delta) { return delta.completion && --open_choices_ == 0; }

 private:
  absl::StatusOr<std::shared_ptr<Generation>> Admit(Generator& generator, const Guard& guard,
                                                    const grpc::CallbackServerContext& context,
                                                    const grpc::ByteBuffer& bytes) {
    Caller caller;
    if (const absl::Status verdict = Identify(guard, context, caller); !verdict.ok()) {
      return generator.Refuse(caller, "", verdict);
    }
    v1::GenerateRequest message;
    if (const absl::Status parsed = Parse(bytes, message); !parsed.ok()) {
      // Without bytes there was no request to count: the call ended before its message arrived.
      return bytes.Valid() ? generator.Refuse(caller, "", parsed) : parsed;
    }
    auto request = FromMessage(message);
    if (!request.ok()) return generator.Refuse(caller, message.request_id(), request.status());
    request->caller = std::move(caller);
    open_choices_ = request->n;
    return generator.Start(*std::move(request), static_cast<int64_t>(bytes.Length()),
                           [weak = this->weak_from_this()] {
                             if (const auto call = weak.lock()) call->Wake();
                           });
  }

  // Advances until no event has come in meanwhile.
  void Drain() {
    int wakes = wakes_.load();
    do {
      if (!finished_) Advance();
      wakes = wakes_.fetch_sub(wakes) - wakes;
    } while (wakes > 0);
  }

  std::shared_ptr<Call> self_;  // gRPC's share, until OnDone.
  std::shared_ptr<Generation> generation_;
  std::atomic<int> wakes_ = 1;  // Not yet answered by an Advance. Start holds the first.
  std::atomic<bool> cancelled_ = false;
  int open_choices_ = 0;
  bool finished_ = false;
};

class UnaryCall final : public Call<grpc::ServerUnaryReactor> {
 public:
  explicit UnaryCall(grpc::ByteBuffer& response) : response_(response) {}

 private:
  void Advance() override {
    if (cancelled()) return FinishCall(generation().End(CallerLeft()));
    while (const std::optional<Delta> delta = generation().Take()) {
      if (const absl::Status fits = Append(*delta); !fits.ok()) {
        return FinishCall(generation().End(fits));
      }
      if (EndsAnswer(*delta)) {
        response_ = Serialize(answer_);
        return FinishCall(generation().End(absl::OkStatus()));
      }
    }
    if (const auto result = generation().result()) FinishCall(*result);
  }

  absl::Status Append(const Delta& delta) {
    v1::GenerateResponse part = ToMessage(delta, generation().model());
    if (delta.completion) part.set_request_id(generation().request_id());
    // Measuring the whole answer at each step would take quadratic time. The sum of the parts is a
    // little more, so the answer itself is measured only when that sum passes the limit.
    answer_bytes_ += part.ByteSizeLong();
    while (answer_.other_choices_size() < delta.index) answer_.add_other_choices();
    Join(std::move(part),
         delta.index == 0 ? answer_ : *answer_.mutable_other_choices(delta.index - 1));
    if (answer_bytes_ > kMaxAnswerBytes) answer_bytes_ = answer_.ByteSizeLong();
    return CheckAnswerSize(answer_bytes_,
                           "call GenerateStream, or ask for fewer choices or top_logprobs");
  }

  grpc::ByteBuffer& response_;
  v1::GenerateResponse answer_;
  size_t answer_bytes_ = 0;
};

class StreamCall final : public Call<grpc::ServerWriteReactor<grpc::ByteBuffer>> {
 public:
  explicit StreamCall(grpc::CallbackServerContext& context) : context_(context) {}

  void OnWriteDone(bool ok) override {
    write_ = ok ? Write::kNone : Write::kFailed;
    Wake();
  }

 private:
  enum class Write { kNone, kOutstanding, kFailed };

  void Advance() override {
    const Write write = write_;
    if (write == Write::kOutstanding) return AdvanceDuringWrite();
    if (write == Write::kFailed) return FinishCall(generation().End(CallerLeft()));
    // Before the cancellation: a caller may well hang up as soon as it has the last delta.
    if (wrote_last_) return FinishCall(generation().End(absl::OkStatus()));
    if (cancelled()) return FinishCall(generation().End(CallerLeft()));

    if (const std::optional<Delta> delta = generation().Take()) {
      v1::GenerateResponse message = ToMessage(*delta, generation().model());
      message.set_request_id(generation().request_id());
      bytes_ = Serialize(message);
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
    // The reader has stalled. A status cannot pass the blocked write, but a reset can.
    const std::optional<absl::Status> result = generation().result();
    if (result && absl::IsCancelled(*result)) context_.TryCancel();
  }

  grpc::CallbackServerContext& context_;
  grpc::ByteBuffer bytes_;
  std::atomic<Write> write_ = Write::kNone;
  bool wrote_last_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartGenerate(Generator& generator, const Guard& guard,
                                        grpc::CallbackServerContext& context,
                                        const grpc::ByteBuffer& request,
                                        grpc::ByteBuffer& response) {
  const auto call = std::make_shared<UnaryCall>(response);
  call->Start(generator, guard, context, request);
  return call.get();
}

grpc::ServerWriteReactor<grpc::ByteBuffer>* StartGenerateStream(
    Generator& generator, const Guard& guard, grpc::CallbackServerContext& context,
    const grpc::ByteBuffer& request) {
  const auto call = std::make_shared<StreamCall>(context);
  call->Start(generator, guard, context, request);
  return call.get();
}

}  // namespace nibble
