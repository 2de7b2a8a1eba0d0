#include "server/api/text_call.h"

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "server/api/call.h"

namespace nibble {
namespace {

class TextCall final : public HttpCall {
 public:
  TextCall(Generator& generator, ErrorShape shape, TextHandler handler, std::string_view body,
           const Wake& wake)
      : result_(std::make_shared<Result>(generator.answer_budget())) {
    auto task = [weak = std::weak_ptr(result_), shape, handler, body = std::string(body),
                 wake](const absl::StatusOr<const ServedModel*>& model) {
      const std::shared_ptr<Result> result = weak.lock();
      if (!result) return;  // The caller went away.
      result->Set(shape, model.ok() ? handler(body, **model) : model.status());
      wake();
    };
    const absl::Status queued = generator.PostTextTask(std::ssize(body), std::move(task));
    if (!queued.ok()) result_->response = ErrorResponse(shape, ApiError::From(queued));
  }

  std::optional<HttpResponse> Next() override {
    const std::lock_guard lock(result_->mutex);
    return std::exchange(result_->response, std::nullopt);
  }

 private:
  // The answer counts against the budget until it has been written.
  struct Result {
    explicit Result(AnswerBudget& budget) : charge(budget) {}

    absl::Status Charge(int64_t bytes) {
      if (bytes <= kMaxWholeAnswerBytes) return charge.TrySet(bytes);
      return absl::ResourceExhaustedError(absl::StrCat(
          "an answer may have at most ", kMaxWholeAnswerBytes, " bytes; send the text in parts"));
    }

    void Set(ErrorShape shape, absl::StatusOr<std::string> json) {
      const std::lock_guard lock(mutex);
      const absl::Status status = json.ok() ? Charge(std::ssize(*json)) : json.status();
      response = status.ok() ? JsonResponse(*std::move(json))
                             : ErrorResponse(shape, ApiError::OfAnswer(status));
    }

    std::mutex mutex;
    AnswerBudget::Charge charge;
    std::optional<HttpResponse> response;
  };

  const std::shared_ptr<Result> result_;
};

}  // namespace

HttpPostHandler TextRoute(Generator& generator, ErrorShape shape, TextHandler handler) {
  return [&generator, shape, handler](std::string_view body, const Caller&,
                                      const HttpCall::Wake& wake) {
    return std::make_unique<TextCall>(generator, shape, handler, body, wake);
  };
}

}  // namespace nibble
