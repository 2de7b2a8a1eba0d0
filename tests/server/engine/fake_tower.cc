#include "tests/server/engine/fake_tower.h"

namespace nibble::test {
namespace {

constexpr ImageCapacity kOnGrid = {.grid_positions = true};

TokenId Embedding(uint8_t identity, int token) { return 1000 * (1 + identity) + token; }

// The result wraps, since a wrong draft may be INT_MAX.
TokenId Turned(TokenId input, int rope_offset) {
  return static_cast<TokenId>(input - int64_t{1'000'000} * rope_offset);
}

}  // namespace

PromptImage FakeImage(int position, ImageGrid grid, uint8_t identity) {
  PromptImage image{position, grid};
  for (size_t i = 0; i < image.digest.size(); ++i) image.digest[i] = RandomWord(Mix(identity), i);
  image.decode = [identity]() -> absl::StatusOr<Pixels> { return Pixels{identity}; };
  return image;
}

TokenId ExpectedInput(const TokenRequest& request, int position, TokenId token) {
  int offset = 0;
  for (const PromptImage& image : request.images) {
    if (image.end() <= position) {
      offset += kOnGrid.RopeOffset(image.grid);
    } else if (image.position <= position) {
      token = Embedding(image.decode()->front(), position - image.position);
    }
  }
  return Turned(token, offset);
}

FakeTower::FakeTower(const ImageCapacity& capacity)
    : capacity_(capacity), embeddings_(size_t{kImagePageTokens} * capacity.pages) {}

TokenId FakeTower::Input(const StepRow& row, int position, TokenId token) const {
  int offset = row.rope_offset;
  for (const RowImage& image : row.images) {
    if (image.end() <= position) {
      offset += kOnGrid.RopeOffset(image.grid);
    } else if (const int index = position - image.position; index >= 0) {
      const int page = image.pages.at(index / kImagePageTokens - image.FirstPage(row.position));
      token = embeddings_.at(page * kImagePageTokens + index % kImagePageTokens);
    }
  }
  return Turned(token, offset);
}

absl::Status FakeTower::Check(const StepPlan& plan) const {
  for (const StepRow& row : plan.rows) {
    if (capacity_.two_way && !row.images.empty() &&
        row.images.back().end() > row.position + std::ssize(row.tokens)) {
      return Invalid("a row ends inside an image");
    }
  }
  if (!plan.tower) return absl::OkStatus();
  const TowerPiece& piece = *plan.tower;
  const bool follows = piece.begin == 0 ? piece.pixels != nullptr
                                        : piece.begin == image_.end && piece.pages == image_.pages;
  if (follows && piece.begin < piece.end && piece.end <= capacity_.Units(piece.grid)) {
    return absl::OkStatus();
  }
  return Invalid("the tower's piece runs from ", piece.begin, " to ", piece.end);
}

// Every piece but the last spoils the pages.
void FakeTower::Run(const TowerPiece& piece) {
  if (piece.begin == 0) image_ = piece;
  image_.end = piece.end;
  const bool is_last = piece.end == capacity_.Units(piece.grid);
  for (int token = 0; token < piece.grid.tokens(); ++token) {
    const int page = piece.pages.at(token / kImagePageTokens);
    embeddings_.at(page * kImagePageTokens + token % kImagePageTokens) =
        is_last ? Embedding(image_.pixels->front(), token) : -1;
  }
}

}  // namespace nibble::test
