// A vision tower whose embeddings are numbers, which the fake model takes in place of token ids.
#pragma once

#include <vector>

#include "backend/capacity.h"
#include "backend/step.h"
#include "server/scheduler/request.h"

namespace nibble::test {

// Images with one `identity` must have one grid.
PromptImage FakeImage(int position, ImageGrid grid, uint8_t identity);

// What the model takes at a position of the request: the token or an image's embedding, and where
// RoPE puts it. Images have grid positions.
TokenId ExpectedInput(const TokenRequest& request, int position, TokenId token);

class FakeTower {
 public:
  explicit FakeTower(const ImageCapacity& capacity);

  // As ExpectedInput, from what the row says and the image pages hold.
  TokenId Input(const StepRow& row, int position, TokenId token) const;
  absl::Status Check(const StepPlan& plan) const;
  void Run(const TowerPiece& piece);

 private:
  const ImageCapacity capacity_;
  std::vector<TokenId> embeddings_;  // [pages][kImagePageTokens]
  TowerPiece image_;  // The first piece of the last image, with the end of its latest.
};

}  // namespace nibble::test
