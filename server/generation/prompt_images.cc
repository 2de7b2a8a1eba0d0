#include "server/generation/prompt_images.h"

#include <algorithm>
#include <utility>

#include "server/generation/limits.h"
#include "server/image/fit.h"
#include "server/image/image_file.h"
#include "server/parse/content.h"
#include "server/scheduler/prefix_key.h"

namespace nibble {
namespace {

// Adds the image's pixels to `total_pixels`.
absl::StatusOr<PromptImage> Describe(const ImageFile& file, const ImageFormat& format,
                                     int64_t& total_pixels) {
  ASSIGN_OR_RETURN(const ImageSize stored, MeasureImage(*file.bytes));
  if ((total_pixels += stored.area()) > kMaxTotalPixels) {
    return Invalid("a conversation's images may have at most ", kMaxTotalPixels,
                   " pixels together");
  }
  ASSIGN_OR_RETURN(const ImageGrid grid, FitImage(stored, format));
  const ImageSize size = {grid.columns * format.token_side, grid.rows * format.token_side};
  const auto decode = [file, size]() -> absl::StatusOr<Pixels> {
    absl::StatusOr<Pixels> pixels = DecodeImage(*file.bytes, size);
    RETURN_IF_ERROR(InContext(file.field, pixels.status()));
    return pixels;
  };
  return PromptImage{.grid = grid, .digest = DigestOf(*file.bytes), .decode = decode};
}

}  // namespace

absl::Status CheckImages(const Conversation& chat, const ServedModel& model) {
  size_t count = 0;
  for (const ChatMessage& message : chat.messages) {
    const std::vector<ImageFile> images = ImagesOf({&message, 1});
    if (images.empty()) continue;
    if (const absl::Status taken = model.Images().status(); !taken.ok()) {
      return absl::UnimplementedError(absl::StrCat(
          images[0].field, " is an image, but this server takes only text: ", taken.message()));
    }
    if (message.role != "user" && message.role != "tool") {
      return Invalid(images[0].field,
                     " is an image, which only a user's message or a tool's result may have");
    }
    count += images.size();
  }
  if (count <= kMaxImages) return absl::OkStatus();
  return Invalid("a conversation may have at most ", kMaxImages, " images, but has ", count);
}

absl::StatusOr<std::vector<PromptImage>> PlaceImages(std::span<const ImageFile> files,
                                                     const ServedModel& model,
                                                     std::vector<TokenId>& prompt) {
  std::vector<PromptImage> images;
  if (files.empty()) return images;
  ASSIGN_OR_RETURN(const ImageFormat format, model.Images());
  if (const auto places = std::ranges::count(prompt, format.placeholder);
      places != std::ssize(files)) {
    return Invalid("the conversation has ", files.size(),
                   " images, but the chat template makes a place for ", places);
  }

  std::vector<TokenId> expanded;
  int64_t total_pixels = 0;
  for (const TokenId token : prompt) {
    if (token != format.placeholder) {
      expanded.push_back(token);
      continue;
    }
    const ImageFile& file = files[images.size()];
    absl::StatusOr<PromptImage> image = Describe(file, format, total_pixels);
    RETURN_IF_ERROR(InContext(file.field, image.status()));
    if (format.opening) expanded.push_back(*format.opening);
    image->position = static_cast<int>(expanded.size());
    expanded.insert(expanded.end(), image->grid.tokens(), token);
    if (format.closing) expanded.push_back(*format.closing);
    images.push_back(*std::move(image));
  }
  prompt = std::move(expanded);
  return images;
}

void KeepLastTokens(int most, std::vector<TokenId>& prompt, std::vector<PromptImage>& images) {
  int dropped = static_cast<int>(prompt.size()) - most;
  if (dropped <= 0) return;
  for (const PromptImage& image : images) {
    if (image.position < dropped) dropped = std::max(dropped, image.end());
  }
  prompt = {prompt.begin() + dropped, prompt.end()};
  for (PromptImage& image : images) image.position -= dropped;
  std::erase_if(images, [](const PromptImage& image) { return image.position < 0; });
}

}  // namespace nibble
