// tests/data/images/make.py wrote the files, and what Pillow and transformers make of them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "absl/strings/escaping.h"
#include "base/json_file.h"
#include "server/image/fit.h"
#include "server/image/image_file.h"
#include "server/scheduler/prefix_key.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using namespace std::string_literals;

constexpr ImageSize kSmall = {23, 17};
const ImageFormat kQwen = {ImageFormat::Fit::kNearest, 32, 1 << 16, 4096 * 32 * 32};
const ImageFormat kGemma = {ImageFormat::Fit::kFill, 48, 0, 280 * 48 * 48};

std::string File(const std::string& name) { return ReadFile(DataPath("images") / name); }

std::vector<JsonNode> Expected(const char* key) {
  return JsonNode::Read(DataPath("images/expected.json")).value()[key].Items().value();
}

template <class Pair>
Pair PairOf(const JsonNode& node) {
  const std::vector<JsonNode> items = node.Items().value();
  return {items.at(0).Get<int>().value(), items.at(1).Get<int>().value()};
}

TEST(ImageFiles, GivePillowsPixels) {
  const std::vector<JsonNode> files = Expected("files");
  ASSERT_GT(files.size(), 20);
  for (const JsonNode& entry : files) {
    const std::string name = entry["name"].Get<std::string>().value();
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const ImageSize size, MeasureImage(File(name)));
    EXPECT_EQ(size, PairOf<ImageSize>(entry["size"]));
    std::string all;
    for (const JsonNode& target : Expected("targets")) {
      ASSERT_OK_AND_ASSIGN(const Pixels pixels, DecodeImage(File(name), PairOf<ImageSize>(target)));
      all.append(pixels.begin(), pixels.end());
    }
    const PrefixKey digest = DigestOf(all);
    EXPECT_EQ(absl::BytesToHexString(std::string(digest.begin(), digest.end())),
              entry["sha256"].Get<std::string>().value());
  }
}

TEST(ImageFiles, ThatAreCutShortAreRefusedOrWhole) {
  for (const char* name : {"baseline.jpg", "progressive.jpg", "turned6.jpg", "rgba.png",
                           "lossy.webp", "lossless.webp"}) {
    const std::string file = File(name);
    const Pixels whole = DecodeImage(file, kSmall).value();
    for (size_t size = 0; size < file.size(); ++size) {
      const absl::StatusOr<Pixels> cut = DecodeImage(file.substr(0, size), kSmall);
      EXPECT_TRUE(cut.ok() ? *cut == whole : absl::IsInvalidArgument(cut.status()))
          << name << " " << size;
    }
  }
}

// Only PNG has checksums, so other damage may give other pixels.
TEST(ImageFiles, SurviveDamageToAnyByte) {
  for (const std::string name : {"progressive.jpg", "turned6.jpg", "rgba.png", "turned.webp"}) {
    const std::string file = File(name);
    const Pixels whole = DecodeImage(file, kSmall).value();
    for (size_t at = 0; at < file.size(); ++at) {
      std::string damaged = file;
      damaged[at] ^= 0x05;
      const absl::StatusOr<Pixels> pixels = DecodeImage(damaged, kSmall);
      if (!pixels.ok()) {
        EXPECT_TRUE(absl::IsInvalidArgument(pixels.status())) << name << " " << at;
      } else {
        EXPECT_TRUE(name.ends_with(".png") ? *pixels == whole : pixels->size() == whole.size())
            << name << " " << at;
      }
    }
  }
}

TEST(ImageFiles, MayHaveTheQuirksOfCamerasAndEditors) {
  const std::string jpeg = File("baseline.jpg"), png = File("rgb.png");
  const auto pixels = [](const std::string& file) { return DecodeImage(file, kSmall).value(); };
  const auto before = [&](const char* marker, const std::string& bytes) {
    return std::string(jpeg).insert(jpeg.find(marker), bytes);
  };
  EXPECT_EQ(pixels(jpeg + "a video"), pixels(jpeg));
  EXPECT_EQ(pixels(jpeg.substr(0, jpeg.size() - 2)), pixels(jpeg));
  EXPECT_EQ(pixels(before("\xff\xdb", "junk")), pixels(jpeg));
  EXPECT_EQ(pixels(before("\xff\xdb", "\xff\xe1\0\x0c"s + "Exif\0\0junk"s)), pixels(jpeg));
  EXPECT_EQ(pixels(png + "more"), pixels(png));

  // Some programs put the EXIF chunk after the pixels.
  std::string turned = File("turned.png");
  const size_t start = turned.find("eXIf") - 4, size = turned.find("IDAT") - 4 - start;
  const std::string exif = turned.substr(start, size);
  turned.erase(start, size);
  turned.insert(turned.find("IEND") - 4, exif);
  EXPECT_EQ(pixels(turned), pixels(File("turned.png")));
}

TEST(ImageFiles, AreRefusedByTheirCause) {
  EXPECT_THAT(MeasureImage(""), FailsWith("is empty"));
  EXPECT_THAT(MeasureImage("<html>Not found"), FailsWith("not a JPEG, PNG or WebP"));
  EXPECT_THAT(MeasureImage(File("refused.gif")), FailsWith("in GIF format"));
  EXPECT_THAT(MeasureImage("\0\0\0\x18"s + "ftypheic"), FailsWith("in HEIC format"));
  EXPECT_THAT(MeasureImage(File("refused-animation.webp")), FailsWith("an animation"));

  std::string huge = File("baseline.jpg");
  huge.replace(huge.find("\xff\xc0") + 5, 4, "\x20\x00\x20\x01"s);
  EXPECT_THAT(MeasureImage(huge), FailsWith("8193 x 8192 pixels, but the limits"));

  std::string scans = File("progressive.jpg");
  const size_t first = scans.find("\xff\xda");
  const std::string scan = scans.substr(first, scans.find("\xff\xc4", first) - first);
  for (int i = 0; i < 100; ++i) scans.insert(first, scan);
  EXPECT_THAT(DecodeImage(scans, kSmall), FailsWith("more than 100 scans"));
}

TEST(FitImage, GivesTheProcessorsSizes) {
  const std::vector<JsonNode> fits = Expected("fits");
  ASSERT_GT(fits.size(), 10);
  for (const JsonNode& fit : fits) {
    const auto size = PairOf<ImageSize>(fit["size"]);
    SCOPED_TRACE(absl::StrCat(size.width, " x ", size.height));
    EXPECT_EQ(FitImage(size, kQwen).value(), PairOf<ImageGrid>(fit["qwen"]));
    EXPECT_EQ(FitImage(size, kGemma).value(), PairOf<ImageGrid>(fit["gemma"]));
  }
}

TEST(FitImage, KeepsTheNarrowestImagesWithinTheLimit) {
  EXPECT_THAT(FitImage({201, 1}, kQwen), FailsWith("more than 200 times"));
  EXPECT_EQ(FitImage({1, 65535}, kGemma).value(), (ImageGrid{280, 1}));
  const ImageFormat few = {ImageFormat::Fit::kNearest, 32, 4 * 32 * 32, 4 * 32 * 32};
  EXPECT_EQ(FitImage({6400, 32}, few).value(), (ImageGrid{1, 4}));
  EXPECT_EQ(FitImage({3, 2}, few).value(), (ImageGrid{2, 2}));
}

}  // namespace
}  // namespace nibble::test
