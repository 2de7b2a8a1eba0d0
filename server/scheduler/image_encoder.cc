#include "server/scheduler/image_encoder.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <utility>

#include "server/scheduler/snapshots.h"

namespace nibble {
namespace {

// Folds a number into the eight bytes of a key from `offset` on.
PrefixKey With(PrefixKey key, size_t offset, uint64_t number) {
  for (; number != 0; number >>= 8) key[offset++] ^= static_cast<uint8_t>(number);
  return key;
}

// Embeddings are shared as widely as the prefix cache is, since a hit shows in the timings: under
// one salt, and not at all by a request that is not to be cached.
PrefixKey KeyOf(const Sequence& sequence, const PromptImage& image) {
  if (sequence.keys.empty()) return With(image.digest, 8, sequence.request.id);
  PrefixKey key = sequence.keys.front();
  for (size_t i = 0; i < key.size(); ++i) key[i] ^= image.digest[i];
  return key;
}

PrefixKey PageKey(const PrefixKey& image, int page) { return With(image, 0, page); }

int FirstPage(const PromptImage& image, int position) {
  return RowImage{image.position}.FirstPage(position);
}

}  // namespace

ImageEncoder::ImageEncoder(const Capacity& capacity)
    : capacity_(capacity), pool_(capacity.images.pages) {}

bool ImageEncoder::IsEncoded(const Sequence& sequence, const PromptImage& image,
                             int position) const {
  const PrefixKey key = KeyOf(sequence, image);
  for (int page = FirstPage(image, position); page < ImageCapacity::Pages(image.grid); ++page) {
    if (!pool_.Find(PageKey(key, page))) return false;
  }
  return true;
}

const PromptImage* ImageEncoder::FirstMissing(const Sequence& sequence, int position,
                                              bool skip_encoding) const {
  for (const PromptImage& image : sequence.ImagesFrom(position)) {
    if (skip_encoding && encoding_ && encoding_->key == KeyOf(sequence, image)) continue;
    if (!IsEncoded(sequence, image, position)) return &image;
  }
  return nullptr;
}

int ImageEncoder::EncodedEnd(const Sequence& sequence, int position) const {
  const PromptImage* missing = FirstMissing(sequence, position, /*skip_encoding=*/false);
  return missing == nullptr ? INT_MAX : std::max(missing->position, position);
}

// While the tower has one of a sequence's images, the next is decoded.
void ImageEncoder::Decode(const Sequence& sequence, int position) {
  const PromptImage* image = FirstMissing(sequence, position, /*skip_encoding=*/true);
  const auto own = std::ranges::find(decodings_, &sequence, &Decoding::sequence);
  if (own != decodings_.end()) {
    if (image != nullptr && own->key == KeyOf(sequence, *image)) return;
    decodings_.erase(own);
  }
  if (image == nullptr || !MakeRoomToDecode(sequence)) return;
  decodings_.push_back({&sequence, KeyOf(sequence, *image),
                        std::make_shared<PixelTask>(sequence.request.id, *image)});
  new_tasks_.push_back(decodings_.back().task);
}

// Running sequences come first, since those that wait may be waiting for them to end.
bool ImageEncoder::MakeRoomToDecode(const Sequence& sequence) {
  if (std::ssize(decodings_) < kMaxPixelTasks) return true;
  const auto order = [](const Sequence& s) { return std::pair(!s.running(), s.rank()); };
  const auto last = std::ranges::max_element(
      decodings_, {}, [&](const Decoding& decoding) { return order(*decoding.sequence); });
  if (order(*last->sequence) < order(sequence)) return false;
  decodings_.erase(last);
  return true;
}

// The tower finishes the image that it has, whoever's that is.
std::optional<TowerPiece> ImageEncoder::PlanPiece(const Sequence& sequence, int position,
                                                  StepBudget& budget) {
  std::shared_ptr<const Pixels> pixels;
  if (!encoding_ && !(pixels = BeginEncoding(sequence, position))) return std::nullopt;
  const ImageCapacity& tower = capacity_.images;
  const int begin = encoding_->units;
  encoding_->units +=
      budget.SpendOnTower(tower.Units(encoding_->grid) - begin, tower.UnitCost(encoding_->grid));
  return TowerPiece{encoding_->grid, begin, encoding_->units, std::move(pixels), encoding_->pages};
}

double ImageEncoder::CostLeft(const Sequence& sequence, int position) const {
  const ImageCapacity& tower = capacity_.images;
  const auto cost = [&](ImageGrid grid, int done) {
    return (tower.Units(grid) - done) * tower.UnitCost(grid);
  };
  if (encoding_) return cost(encoding_->grid, encoding_->units);
  const PromptImage* image = FirstDecoded(sequence, position);
  return image == nullptr ? 0 : cost(image->grid, 0);
}

const PromptImage* ImageEncoder::FirstDecoded(const Sequence& sequence, int position) const {
  const PromptImage* image = FirstMissing(sequence, position, /*skip_encoding=*/false);
  const auto own = std::ranges::find(decodings_, &sequence, &Decoding::sequence);
  const bool is_own =
      image != nullptr && own != decodings_.end() && own->key == KeyOf(sequence, *image);
  return is_own && own->task->done() && own->task->pixels().ok() ? image : nullptr;
}

std::shared_ptr<const Pixels> ImageEncoder::BeginEncoding(const Sequence& sequence, int position) {
  const PromptImage* image = FirstDecoded(sequence, position);
  if (image == nullptr) return nullptr;
  const auto own = std::ranges::find(decodings_, &sequence, &Decoding::sequence);
  // In deterministic mode a row may have to take the end of an earlier image along with this one.
  for (const PromptImage* earlier = sequence.ImagesFrom(position).data(); earlier != image;
       ++earlier) {
    for (int page = FirstPage(*earlier, position); page < ImageCapacity::Pages(earlier->grid);
         ++page) {
      pool_.Refresh(PageKey(KeyOf(sequence, *earlier), page));
    }
  }
  encoding_ = {&sequence, own->key, image->grid};
  encoding_->pages.resize(ImageCapacity::Pages(image->grid));
  for (PageId& page : encoding_->pages) page = pool_.Allocate();
  auto pixels = std::make_shared<const Pixels>(*std::move(own->task->pixels()));
  decodings_.erase(own);
  Decode(sequence, position);
  return pixels;
}

void ImageEncoder::PlanRow(const Sequence& sequence, StepRow& row) {
  const int end = row.position + static_cast<int>(row.tokens.size());
  row.images.clear();
  row.rope_offset = 0;
  for (const PromptImage& image : sequence.request.images) {
    if (image.position >= end) break;
    if (image.end() <= row.position) {
      row.rope_offset += capacity_.images.RopeOffset(image.grid);
      continue;
    }
    const PrefixKey key = KeyOf(sequence, image);
    RowImage& part = row.images.emplace_back(RowImage{image.position, image.grid});
    for (int page = FirstPage(image, row.position); page < ImageCapacity::Pages(image.grid);
         ++page) {
      part.pages.push_back(*pool_.Find(PageKey(key, page)));
    }
  }

  // The conversation's next turn may resume a little before this prompt's end, and so inside an
  // image. It needs only the last pages of that, so the others are the first to be evicted.
  const int kept_tokens = capacity_.ResumeTokens() + SnapshotPlaces::kOpeningTokens;
  for (const PromptImage& image : sequence.ImagesFrom(row.position).first(row.images.size())) {
    if (image.end() > end) break;
    for (int page = 0; page < FirstPage(image, image.end() - kept_tokens); ++page) {
      pool_.Demote(PageKey(KeyOf(sequence, image), page));
    }
  }
}

void ImageEncoder::FinishStep() {
  if (!encoding_ || encoding_->units < capacity_.images.Units(encoding_->grid)) return;
  for (int page = 0; page < std::ssize(encoding_->pages); ++page) {
    pool_.Publish(encoding_->pages[page], PageKey(encoding_->key, page));
  }
  ReleaseEncoding();
  ++encoded_images_;
}

void ImageEncoder::ReleaseEncoding() {
  for (const PageId page : encoding_->pages) pool_.Release(page);
  encoding_.reset();
}

absl::Status ImageEncoder::Failure(const Sequence& sequence) const {
  const auto own = std::ranges::find(decodings_, &sequence, &Decoding::sequence);
  if (own == decodings_.end() || !own->task->done()) return absl::OkStatus();
  return own->task->pixels().status();
}

void ImageEncoder::Abandon(const Sequence& sequence) {
  std::erase_if(decodings_, [&](const Decoding& other) { return other.sequence == &sequence; });
  if (encoding_ && encoding_->sequence == &sequence) ReleaseEncoding();
}

absl::Status ImageEncoder::Audit() const {
  std::vector<int> holders(pool_.size());
  if (encoding_) {
    for (const PageId page : encoding_->pages) ++holders[page];
  }
  return pool_.Audit(holders);
}

}  // namespace nibble
