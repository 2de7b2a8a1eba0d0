#include "server/api/call.h"

#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/generation/answer.h"
#include "server/log/log.h"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;

absl::Status Cancelled(LiteralText reason) {
  return LoggableError(absl::StatusCode::kCancelled, reason);
}

int64_t EchoBytes(const Delta& echo) {
  return static_cast<int64_t>(echo.prompt_ids.size() * sizeof(TokenId)) +
         BytesInMemory(echo.prompt_logprobs);
}

class GenerationCall final : public HttpCall {
 public:
  GenerationCall(Generator& generator, ErrorShape shape, absl::StatusOr<Exchange> exchange,
                 const Caller& caller, const Wake& wake)
      : shape_(shape),
        keep_alive_(generator.limits().keep_alive),
        whole_charge_(generator.answer_budget()),
        stream_charge_(generator.answer_budget()) {
    const absl::Status status = exchange.ok() ? Start(generator, *exchange, caller, wake)
                                              : generator.Refuse(caller, "", exchange.status());
    if (!status.ok()) {
      refusal_ = ErrorResponse(shape_, ApiError::From(status));
      EndAll(Cancelled("another prompt of the request was refused"));
    }
  }

  ~GenerationCall() override { EndAll(Cancelled("the caller went away")); }

  // Nothing is sent before the first delta or keep-alive, so that a refusal has its own status
  // line.
  std::optional<HttpResponse> Next() override {
    if (refusal_) return refusal_;
    std::string output;
    // A write has at most one delta of each prompt. What is left stays in the backlogs, and a
    // generation learns that its delta was read when the next is taken.
    for (size_t passed = 0; passed < prompts_.size() && output.size() < kMaxDeltaBytes; ++passed) {
      const absl::Status status = Advance(next_prompt_, output);
      if (!status.ok()) return Fail(status, std::move(output));
      next_prompt_ = (next_prompt_ + 1) % prompts_.size();
    }
    const bool more = finished_prompts_ < prompts_.size();
    if (!more) output += writer_->Finish();
    // The server asks for the next part, or destroys the call, only when this one has been written.
    SetCharge(more ? HeldBytes(output) : std::ssize(output));
    if (output.empty()) {
      if (!request_->stream || Clock::now() - last_output_at_ < keep_alive_) return std::nullopt;
      output = ": keep-alive\n\n";
    }
    last_output_at_ = Clock::now();
    return request_->stream ? Events(std::move(output), more) : JsonResponse(std::move(output));
  }

 private:
  // One prompt's generation.
  struct PromptState {
    std::shared_ptr<Generation> generation;
    int open_choices = 0;
    // A generation reports the prompt's ids and scores for choice 0 alone, but OpenAI's API echoes
    // them in every choice. This copy is replayed for the choices after its `index`.
    std::optional<Delta> prompt_echo;
  };

  absl::Status Start(Generator& generator, const Exchange& exchange, const Caller& caller,
                     const Wake& wake) {
    request_ = exchange.request;
    request_->settings.caller = caller;
    std::vector<int64_t> wire_bytes;
    for (const ApiRequest::Prompt& prompt : request_->prompts)
      wire_bytes.push_back(prompt.wire_bytes);
    RETURN_IF_ERROR(generator.CheckListFits(request_->settings, wire_bytes));

    std::optional<Conversation> chat = std::exchange(request_->settings.chat, std::nullopt);
    for (ApiRequest::Prompt& prompt : request_->prompts) {
      GenerationRequest one = request_->settings;
      one.chat = std::exchange(chat, std::nullopt);
      // The echo of a prompt that may be cut is made from its tokens.
      const bool echoes_text = request_->echo && !one.truncate_prompt_tokens;
      one.prompt = echoes_text ? prompt.text : std::exchange(prompt.text, "");
      one.token_ids = std::move(prompt.token_ids);
      ASSIGN_OR_RETURN(auto generation, generator.Start(std::move(one), prompt.wire_bytes, wake));
      prompts_.push_back({std::move(generation), request_->settings.n});
      request_->settings.request_id = prompts_.front().generation->request_id();
    }
    request_->settings.logit_bias.clear();  // The queue does not count this copy.
    writer_ = exchange.new_writer(prompts_.front().generation->model());
    return absl::OkStatus();
  }

  // Takes the prompt's deltas until one adds to `output`, or none is left.
  absl::Status Advance(size_t prompt, std::string& output) {
    PromptState& state = prompts_[prompt];
    for (const size_t size = output.size(); state.open_choices > 0 && output.size() == size;) {
      const std::optional<Delta> delta = Take(state);
      if (!delta) return state.generation->result().value_or(absl::OkStatus());
      output += writer_->Add(static_cast<int>(prompt), *delta, *state.generation);
      if (writer_->held_bytes() > kMaxWholeAnswerBytes) {
        return absl::ResourceExhaustedError(
            absl::StrCat("an answer may have at most ", kMaxWholeAnswerBytes,
                         " bytes; set stream, or ask for fewer choices or log-probabilities"));
      }
      if (!request_->stream) RETURN_IF_ERROR(whole_charge_.TrySet(HeldBytes(output)));
      if (delta->completion && --state.open_choices == 0) {
        RETURN_IF_ERROR(state.generation->End(absl::OkStatus()));
        ++finished_prompts_;
      }
    }
    return absl::OkStatus();
  }

  int64_t HeldBytes(const std::string& output) const {
    return writer_->held_bytes() + echo_bytes_ + std::ssize(output);
  }

  void SetCharge(int64_t bytes) {
    request_->stream ? stream_charge_.Set(bytes) : whole_charge_.Set(bytes);
  }

  std::optional<Delta> Take(PromptState& state) {
    if (state.prompt_echo && ++state.prompt_echo->index < request_->settings.n) {
      return state.prompt_echo;
    }
    if (state.prompt_echo) echo_bytes_ -= EchoBytes(*state.prompt_echo);
    state.prompt_echo.reset();
    std::optional<Delta> delta = state.generation->Take();
    if (delta && request_->settings.n > 1 &&
        !(delta->prompt_ids.empty() && delta->prompt_logprobs.empty())) {
      state.prompt_echo = {.prompt_ids = delta->prompt_ids,
                           .prompt_logprobs = delta->prompt_logprobs};
      echo_bytes_ += EchoBytes(*state.prompt_echo);
    }
    return delta;
  }

  HttpResponse Fail(const absl::Status& error, std::string events) {
    EndAll(error);
    const ApiError failure = ApiError::OfAnswer(error);
    if (streaming_) events += writer_->Fail(failure);
    writer_.reset();
    for (PromptState& state : prompts_) state.prompt_echo.reset();
    SetCharge(std::ssize(events));
    return streaming_ ? Events(std::move(events), /*more=*/false) : ErrorResponse(shape_, failure);
  }

  HttpResponse Events(std::string events, bool more) {
    HttpResponse part{.body = std::move(events), .more = more};
    if (!std::exchange(streaming_, true)) {
      part.content_type = "text/event-stream; charset=utf-8";
      // Without the second, nginx holds events back.
      part.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};
    }
    return part;
  }

  void EndAll(const absl::Status& status) {
    for (const PromptState& state : prompts_) state.generation->End(status).IgnoreError();
  }

  const ErrorShape shape_;
  const Clock::duration keep_alive_;
  Clock::time_point last_output_at_ = Clock::now();
  AnswerBudget::Charge whole_charge_;
  AnswerBudget::StreamCharge stream_charge_;
  std::shared_ptr<ApiRequest> request_;
  std::optional<HttpResponse> refusal_;
  std::unique_ptr<AnswerWriter> writer_;
  std::vector<PromptState> prompts_;
  int64_t echo_bytes_ = 0;  // Of every prompt_echo together.
  size_t next_prompt_ = 0;
  size_t finished_prompts_ = 0;
  bool streaming_ = false;  // The headers have been sent.
};

}  // namespace

HttpPostHandler GenerationRoute(Generator& generator, ErrorShape shape, ExchangeParser parse) {
  return [&generator, shape, parse = std::move(parse)](std::string_view body, const Caller& caller,
                                                       const HttpCall::Wake& wake) {
    return std::make_unique<GenerationCall>(generator, shape, parse(body, caller), caller, wake);
  };
}

}  // namespace nibble
