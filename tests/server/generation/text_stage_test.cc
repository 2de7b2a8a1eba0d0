#include <chrono>
#include <latch>
#include <memory>
#include <thread>

#include "server/generation/generator.h"
#include "tests/server/engine/fake_backend.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using namespace std::chrono_literals;

TEST(TextStage, HoldsTheEngineBackWhileItIsBehindAndLosesNothing) {
  constexpr int kTokens = 2000;  // Their scores take 384 KB, and 16 KiB may wait for the stage.
  Metrics metrics("m", "0", /*for_vllm=*/false);
  std::latch may_go_on(1);
  Generator generator({.limits = {.answer_mib = 1}}, metrics,
                      [](const absl::Status&) { ADD_FAILURE(); });
  Capacity capacity = FakeBackend::kDefaultCapacity;
  capacity.max_context = 2048;
  capacity.pages = capacity.max_context / capacity.page_tokens;
  auto owned = std::make_unique<FakeBackend>(capacity);
  const FakeBackend& backend = *owned;
  generator.Serve({.names = {"m"}, .backend = std::move(owned)});

  GenerationRequest request{.token_ids = std::vector<TokenId>{1}, .max_tokens = kTokens};
  request.ignore_eos = request.logprobs = true;
  request.top_logprobs = 20;
  // The stage wakes transports on its own thread, so this one keeps it from the engine's reports.
  ASSERT_OK_AND_ASSIGN(const auto generation,
                       generator.Start(std::move(request), 100, [&] { may_go_on.wait(); }));
  while (backend.tokens_computed() == 0) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(backend.tokens_computed(), kTokens / 8);
  may_go_on.count_down();

  size_t scores = 0;
  for (bool complete = false; !complete && !generation->result(); std::this_thread::yield()) {
    if (const std::optional<Delta> delta = generation->Take()) {
      scores += delta->logprobs.size();
      complete = delta->completion.has_value();
    }
  }
  EXPECT_OK(generation->End(absl::OkStatus()));
  EXPECT_EQ(scores, kTokens);
}

}  // namespace
}  // namespace nibble::test
