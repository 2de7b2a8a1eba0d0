// Images as they cross the seam. docs/images.md follows one from the request to the decoder.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/math.h"

namespace nibble {

inline constexpr char kNoTower[] = "the model has no vision tower of Qwen3.5's or Gemma 4's kind";

// The tokens that stand for an image, row by row. Each is a square of its pixels.
struct ImageGrid {
  int rows = 0, columns = 0;

  int tokens() const { return rows * columns; }
  friend bool operator==(const ImageGrid&, const ImageGrid&) = default;
};

// How a model's processor sizes an image, and which tokens stand for it in a prompt.
struct ImageFormat {
  enum class Fit {
    kNearest,  // Each side is rounded to whole tokens, and scaled only if the area is out of range.
    kFill,     // The image is scaled, up or down, to the largest area.
  };

  Fit fit = Fit::kNearest;
  int token_side = 0;  // In pixels.
  int64_t min_pixels = 0, max_pixels = 0;

  // The template writes one placeholder for an image. It is repeated for each of the image's
  // tokens, between `opening` and `closing` if those are set.
  int32_t placeholder = 0;
  std::optional<int32_t> opening, closing;

  int max_tokens() const { return static_cast<int>(max_pixels / token_side / token_side); }
};

// The tower leaves an image's embeddings in image pages, a pool of their own beside the KV cache.
inline constexpr int kImagePageTokens = 16;

// What a plan may ask of the vision tower. Without one, `pages` is 0.
struct ImageCapacity {
  int pages = 0;  // Their ids run from 0. There are enough for several of the largest images.
  int max_tokens = 0;
  int token_side = 0;  // As in ImageFormat.

  // The tower takes each token of an image through this many stages, all tokens through one before
  // any through the next. A unit of its work is one token in one stage.
  int stages = 0;
  // In the units of Capacity's costs: one unit of work, and its attention to one token.
  double unit_cost = 0, attended_token_cost = 0;

  // Whether an image's tokens see its later ones in the decoder. No row may then end inside one.
  bool two_way = false;
  // Whether an image takes only as many RoPE positions as its longer side has tokens (M-RoPE).
  bool grid_positions = false;

  int Units(ImageGrid grid) const { return stages * grid.tokens(); }
  double UnitCost(ImageGrid grid) const { return unit_cost + attended_token_cost * grid.tokens(); }
  static int Pages(ImageGrid grid) { return CeilDiv(grid.tokens(), kImagePageTokens); }
  // What an image adds to StepRow::rope_offset for the tokens after it.
  int RopeOffset(ImageGrid grid) const {
    return grid_positions ? std::max(grid.rows, grid.columns) - grid.tokens() : 0;
  }
};

using Pixels = std::vector<uint8_t>;  // [height][width][red, green, blue]

// One step's part in encoding an image. The tower holds one image at a time: a piece either begins
// one, which abandons the last, or goes on where the last piece ended.
struct TowerPiece {
  ImageGrid grid;
  int begin = 0, end = 0;                // Of the image's units of work.
  std::shared_ptr<const Pixels> pixels;  // Set if `begin` is 0.
  // The image pages for its embeddings. The piece runs after the step's rows, so only a later step
  // may read them, once the last piece has run.
  std::vector<int32_t> pages;
};

// An image of which a row has some tokens.
struct RowImage {
  int position = 0;  // Of its first token, which may be before the row.
  ImageGrid grid;
  // Its image pages, from that of its first token in the row through its last.
  std::vector<int32_t> pages;

  int end() const { return position + grid.tokens(); }
  int FirstPage(int row_position) const {
    return std::max(row_position - position, 0) / kImagePageTokens;
  }
};

}  // namespace nibble
