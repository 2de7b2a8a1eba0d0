#include "server/hub/settings.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <optional>

#include "tests/support/files.h"

namespace nibble::test {
namespace {

// Starts with none of the variables set, and restores them.
class SettingsTest : public ::testing::Test {
 protected:
  SettingsTest() {
    for (const char* name :
         {"HOME", "XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE", "HF_TOKEN",
          "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_ENDPOINT",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ETAG_TIMEOUT"}) {
      const char* value = std::getenv(name);
      saved_[name] = value == nullptr ? std::nullopt : std::optional<std::string>(value);
      unsetenv(name);
    }
  }
  ~SettingsTest() override {
    for (const auto& [name, value] : saved_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
  }

  // Sets one more variable.
  static HubSettings With(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
    return HubSettings::FromEnvironment();
  }

  const TempFolder home_;
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(SettingsTest, EachCacheVariableOutranksTheLast) {
  const std::filesystem::path& home = home_.path();
  EXPECT_EQ(HubSettings::FromEnvironment().cache, "");
  EXPECT_EQ(With("HOME", home).cache, home / ".cache/huggingface/hub");
  EXPECT_EQ(With("XDG_CACHE_HOME", home / "xdg").cache, home / "xdg/huggingface/hub");
  EXPECT_EQ(With("HF_HOME", "").cache, home / "xdg/huggingface/hub");
  EXPECT_EQ(With("HF_HOME", "~/hf").cache, home / "hf/hub");
  EXPECT_EQ(With("HUGGINGFACE_HUB_CACHE", home / "old").cache, home / "old");
  EXPECT_EQ(With("HF_HUB_CACHE", home / "new").cache, home / "new");
}

TEST_F(SettingsTest, EachTokenSourceOutranksTheLast) {
  EXPECT_EQ(With("HF_HOME", home_.path()).token, "");
  WriteFile(home_.path() / "token", "\xEF\xBB\xBFhf_saved\r\n");
  EXPECT_EQ(HubSettings::FromEnvironment().token, "hf_saved");
  EXPECT_EQ(HubSettings::FromEnvironment().token_source,
            "the file " + (home_.path() / "token").string());
  WriteFile(home_.path() / "other", "hf_other");
  EXPECT_EQ(With("HF_TOKEN_PATH", home_.path() / "other").token, "hf_other");
  EXPECT_EQ(With("HUGGING_FACE_HUB_TOKEN", "hf_old").token, "hf_old");
  EXPECT_EQ(With("HF_TOKEN", " hf_new\n").token, "hf_new");
  EXPECT_EQ(HubSettings::FromEnvironment().token_source, "HF_TOKEN");
  EXPECT_EQ(With("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").token, "");
}

TEST_F(SettingsTest, ReadsTheEndpointOfflineModeAndTimeouts) {
  EXPECT_EQ(With("HF_ENDPOINT", "").endpoint, "https://huggingface.co");
  EXPECT_EQ(With("HF_ENDPOINT", "https://mirror.example/hf/").endpoint,
            "https://mirror.example/hf");
  EXPECT_TRUE(With("HF_HUB_OFFLINE", "yes").offline);
  EXPECT_FALSE(With("HF_HUB_OFFLINE", "0").offline);
  EXPECT_TRUE(With("TRANSFORMERS_OFFLINE", "1").offline);
  EXPECT_EQ(With("HF_HUB_ETAG_TIMEOUT", "45").metadata_timeout.count(), 45);
  EXPECT_EQ(With("HF_HUB_ETAG_TIMEOUT", "1e30").metadata_timeout.count(), 24 * 3600);
  EXPECT_EQ(With("HF_HUB_ETAG_TIMEOUT", "soon").metadata_timeout.count(), 10);
}

}  // namespace
}  // namespace nibble::test
