#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "backend/capacity.h"
#include "backend/step.h"
#include "server/scheduler/page_pool.h"
#include "server/scheduler/sequence.h"
#include "server/scheduler/step_budget.h"

namespace nibble {

// Decodes one image for the tower.
class PixelTask {
 public:
  PixelTask(RequestId id, const PromptImage& image) : id_(id), decode_(image.decode) {}

  RequestId id() const { return id_; }
  // Call it once, on any thread.
  void Run() {
    pixels_ = decode_();
    done_ = true;
  }
  bool done() const { return done_; }
  absl::StatusOr<Pixels>& pixels() { return pixels_; }  // Valid once the task is done.

 private:
  const RequestId id_;
  const std::function<absl::StatusOr<Pixels>()> decode_;
  absl::StatusOr<Pixels> pixels_;
  std::atomic<bool> done_ = false;
};

// The scheduler's part in images: which are decoded, which the tower encodes, and the image pages
// that hold the results. See "Images" in docs/scheduling.md.
//
// Only the image in the tower holds pages. Those of an encoded image are evictable at once, and are
// looked up again for each row, so no sequence can keep another waiting for them.
class ImageEncoder {
 public:
  // So many images may be decoded, or wait as pixels, at a time.
  static constexpr int kMaxPixelTasks = 8;

  // The capacity must outlive it.
  explicit ImageEncoder(const Capacity& capacity);

  // Returns the position up to which rows from `position` on have all their embeddings, or INT_MAX.
  int EncodedEnd(const Sequence& sequence, int position) const;
  // Has the first image that the sequence lacks from `position` on decoded, if there is room.
  void Decode(const Sequence& sequence, int position);
  // Returns the tower's next piece of work towards that image, as much as the budget covers. There
  // is none while its pixels are not ready. Call it at most once a step.
  std::optional<TowerPiece> PlanPiece(const Sequence& sequence, int position, StepBudget& budget);
  // The cost of that piece if it took its image to the end, or 0 if there is none.
  double CostLeft(const Sequence& sequence, int position) const;
  // Sets row.images and row.rope_offset, for a row that ends by EncodedEnd.
  void PlanRow(const Sequence& sequence, StepRow& row);
  // Lets later steps read the image whose last piece this step has.
  void FinishStep();

  // The tasks that were made since the last call. One that has expired is not wanted any more.
  std::vector<std::weak_ptr<PixelTask>> TakeTasks() { return std::exchange(new_tasks_, {}); }
  // The error of the sequence's task, if that has failed.
  absl::Status Failure(const Sequence& sequence) const;
  // Drops what was begun for a sequence that is paused, or ends.
  void Abandon(const Sequence& sequence);

  int64_t encoded_images() const { return encoded_images_; }
  absl::Status Audit() const;

 private:
  struct Decoding {
    const Sequence* sequence;
    PrefixKey key;  // Of the image.
    std::shared_ptr<PixelTask> task;
  };
  struct Encoding {
    const Sequence* sequence;  // For which it was begun.
    PrefixKey key;
    ImageGrid grid;
    std::vector<PageId> pages;
    int units = 0;  // Those that have been planned.
  };

  bool IsEncoded(const Sequence& sequence, const PromptImage& image, int position) const;
  // Null if there is none. With `skip_encoding` the image in the tower does not count.
  const PromptImage* FirstMissing(const Sequence& sequence, int position, bool skip_encoding) const;
  // The first missing image if its pixels are ready, and otherwise null.
  const PromptImage* FirstDecoded(const Sequence& sequence, int position) const;
  bool MakeRoomToDecode(const Sequence& sequence);
  std::shared_ptr<const Pixels> BeginEncoding(const Sequence& sequence, int position);
  void ReleaseEncoding();

  const Capacity& capacity_;
  PagePool pool_;
  std::vector<Decoding> decodings_;  // At most one for a sequence.
  std::vector<std::weak_ptr<PixelTask>> new_tasks_;
  std::optional<Encoding> encoding_;
  int64_t encoded_images_ = 0;
};

}  // namespace nibble
