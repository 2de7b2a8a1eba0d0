// Transfers that fail, are damaged or are cut short.
#include <pty.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "tests/server/hub/fixture.h"

namespace {
std::atomic<int> flock_error = 0;
}  // namespace

// This replaces the C library's flock, so that a test can act as a file system without locks.
extern "C" int flock(int descriptor, int operation) noexcept {
  if (flock_error == 0) return static_cast<int>(syscall(SYS_flock, descriptor, operation));
  errno = flock_error;
  return -1;
}

namespace nibble::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class DownloadTest : public HubTest {
 protected:
  void SpoilWeights(std::function<void(const Request&, Reply&)> spoil) {
    hub_.SetTamper([spoil](const Request& request, Reply& reply) {
      if (request.Fetches(kWeights)) spoil(request, reply);
    });
  }

  void LeavePartial(std::string_view content) const {
    fs::create_directories(Partial().parent_path());
    WriteFile(Partial(), content);
  }

  void ExpectNoWeightsInCache() const {
    EXPECT_FALSE(fs::exists(WeightsBlob()));
    EXPECT_FALSE(fs::is_symlink(Repository() / "snapshots" / commit_ / kWeights));
    EXPECT_FALSE(fs::exists(Repository() / "refs/main"));
  }
};

TEST_F(DownloadTest, GoesOnForAsLongAsItProgresses) {
  options_.hub.attempts = 2;
  SpoilWeights([](const Request&, Reply& reply) { reply.cut_after = 30'000; });
  ExpectWholeModel();
  EXPECT_THAT(TakeWeightRanges(), ElementsAre("", "30000-", "60000-", "90000-"));
  EXPECT_FALSE(fs::exists(Partial()));
}

TEST_F(DownloadTest, BringsTheChatTemplates) {
  for (const char* name :
       {"chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    files_[name] = name;
  }
  hub_.Commit(files_);
  ExpectWholeModel();
}

TEST_F(DownloadTest, ResumesInTheNextRun) {
  SpoilWeights([](const Request& request, Reply& reply) {
    reply.cut_after = request.range.empty() ? 7 : 0;
  });
  EXPECT_THAT(Resolve(), FailsWith("downloads resume"));
  EXPECT_THAT(TakeWeightRanges(), SizeIs(options_.hub.attempts));
  ExpectNoWeightsInCache();
  hub_.SetTamper(nullptr);
  ExpectWholeModel();
  EXPECT_THAT(TakeWeightRanges(), ElementsAre("7-"));
}

TEST_F(DownloadTest, ResumesAfterASilence) {
  options_.hub.download_timeout = std::chrono::seconds(1);
  SpoilWeights([](const Request& request, Reply& reply) {
    if (!request.range.empty()) return;
    reply.cut_after = 1;
    reply.hang = true;
  });
  ExpectWholeModel();
  EXPECT_THAT(TakeWeightRanges(), ::testing::Contains("1-"));
}

TEST_F(DownloadTest, RetriesEveryKindOfRequest) {
  hub_.SetTamper(
      [seen = std::map<std::string, int>()](const Request& request, Reply& reply) mutable {
        const int count = ++seen[request.method + request.path];
        if (count == 1) reply = {429, {{"Retry-After", "0"}}, "Slow down"};
        if (count == 2) reply = {502, {}, "Bad gateway"};
      });
  ExpectWholeModel();
}

TEST_F(DownloadTest, WaitsAsLongAsTheRateLimitSays) {
  const std::pair<std::map<std::string, std::string>, int> cases[] = {
      {{{"RateLimit", R"("api";r=0;t=55)"}}, 55},
      {{{"RateLimit", R"("api"; r=9; t=200, "resolvers"; r=0; t=70)"}, {"Retry-After", "5"}}, 70},
      {{{"RateLimit", R"("api";r=0;t=86400)"}}, 300},
      {{{"RateLimit", R"("api";r=0;t=soon)"}}, 0},
      {{{"Retry-After", "120"}}, 120}};
  for (const auto& [headers, seconds] : cases) {
    fs::remove_all(Repository());
    std::vector<std::chrono::milliseconds> waits;
    options_.hub.sleep = [&](std::chrono::milliseconds wait) { waits.push_back(wait); };
    hub_.SetTamper(
        [refusal = Reply{429, headers}, first = true](const Request&, Reply& reply) mutable {
          if (std::exchange(first, false)) reply = refusal;
        });
    ExpectWholeModel();
    EXPECT_THAT(waits, ElementsAre(std::chrono::seconds(seconds)));
  }
}

TEST_F(DownloadTest, StartsOverWhenTheServerWillNotResume) {
  const Reply answers[] = {
      {200, {}, weights_}, {416}, {206, {{"Content-Range", "bytes 1-9/10"}}, "123456789"}};
  for (const Reply& answer : answers) {
    fs::remove_all(Repository());
    LeavePartial(weights_.substr(0, 500));
    SpoilWeights([answer](const Request& request, Reply& reply) {
      if (!request.range.empty()) reply = answer;
    });
    ExpectWholeModel();
    EXPECT_THAT(TakeWeightRanges(), SizeIs(answer.code == 200 ? 1 : 2));
  }
}

TEST_F(DownloadTest, MakesTheBestOfWhatTheLastRunLeft) {
  const std::pair<std::string, Strings> cases[] = {
      {weights_, {}}, {weights_ + "!", {""}}, {"damaged", {"7-", ""}}, {"", {""}}};
  for (const auto& [left, ranges] : cases) {
    fs::remove_all(Repository());
    LeavePartial(left);
    ExpectWholeModel();
    EXPECT_EQ(TakeWeightRanges(), ranges);
  }
}

TEST_F(DownloadTest, DiscardsAWrongHashOfEitherKind) {
  for (const std::string name : {"config.json", kWeights}) {
    hub_.SetTamper([name](const Request& request, Reply& reply) {
      if (request.Fetches(name)) reply.body[1] ^= 1;
    });
    EXPECT_THAT(Resolve(), FailsWith(name + ": the download's hash is"));
    EXPECT_FALSE(fs::exists(Repository() / "snapshots" / commit_ / name));
  }
  ExpectNoWeightsInCache();
  EXPECT_FALSE(fs::exists(Partial()));
  hub_.SetTamper(nullptr);
  ExpectWholeModel();
}

TEST_F(DownloadTest, RefusesAWrongSize) {
  SpoilWeights([](const Request&, Reply& reply) { reply.body += "!"; });
  EXPECT_THAT(Resolve(), FailsWith("sent more than"));
  SpoilWeights([](const Request&, Reply& reply) { reply.body.pop_back(); });
  EXPECT_THAT(Resolve(), FailsWith("ended after"));
  ExpectNoWeightsInCache();
}

TEST_F(DownloadTest, RefusesAnswersThatAreNotTheHubs) {
  hub_.SetTamper([](const Request&, Reply& reply) { reply = {200, {}, "<html>Sign in</html>"}; });
  EXPECT_THAT(Resolve(), FailsWith(hub_.endpoint() + " is not valid JSON"));
  hub_.SetTamper([](const Request& request, Reply& reply) {
    reply = {302, {{"Location", request.path}}};
  });
  EXPECT_THAT(Resolve(), FailsWith("redirects without end"));
  const std::string file_url = "file://" + (cache_.path() / "private").string();
  WriteFile(cache_.path() / "private", "{}");
  hub_.SetTamper([=](const Request&, Reply& reply) { reply = {302, {{"Location", file_url}}}; });
  EXPECT_THAT(Resolve(), FailsWith("check HF_ENDPOINT"));
}

TEST_F(DownloadTest, DoesNotStartWhatTheDiskCannotHold) {
  hub_.SetTamper([](const Request&, Reply& reply) {
    if (reply.code == 302) reply.headers["X-Linked-Size"] = "9000000000000000000";
  });
  EXPECT_THAT(Resolve(), FailsWith("set HF_HOME to a larger disk"));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());
}

TEST_F(DownloadTest, KeepsWhatItHasWhenTheDiskFills) {
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &original), 0);
  const rlimit small{40'000, original.rlim_max};
  const sighandler_t handler = signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = Resolve().status();
  setrlimit(RLIMIT_FSIZE, &original);
  signal(SIGXFSZ, handler);

  EXPECT_THAT(status, FailsWith("Free some space"));
  ExpectNoWeightsInCache();
  ExpectWholeModel();
  EXPECT_THAT(TakeWeightRanges(), ElementsAre("", "40000-"));
}

TEST_F(DownloadTest, SurvivesTheDeathOfTheProcess) {
  // The limit kills the child in the middle of a write, with its lock held and nothing unwound.
  const pid_t child = fork();
  if (child == 0) {
    const rlimit small{40'000, 40'000};
    setrlimit(RLIMIT_FSIZE, &small);
    signal(SIGXFSZ, [](int) { _exit(7); });
    Resolve().IgnoreError();
    _exit(0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_EQ(WEXITSTATUS(status), 7);
  ExpectNoWeightsInCache();
  ExpectWholeModel();
  EXPECT_THAT(TakeWeightRanges(), ElementsAre("", "40000-"));
}

TEST_F(DownloadTest, DrawsABarOnlyOnATerminal) {
  ::testing::internal::CaptureStderr();
  ExpectWholeModel();
  EXPECT_EQ(::testing::internal::GetCapturedStderr().find('\r'), std::string::npos);

  fs::remove_all(Repository());
  int screen = -1;
  int terminal = -1;
  ASSERT_EQ(openpty(&screen, &terminal, nullptr, nullptr, nullptr), 0);
  const int original = dup(STDERR_FILENO);
  dup2(terminal, STDERR_FILENO);
  close(terminal);
  ExpectWholeModel();
  dup2(original, STDERR_FILENO);
  close(original);
  std::string shown;
  for (char byte = 0; read(screen, &byte, 1) == 1;) shown += byte;
  close(screen);
  EXPECT_THAT(shown, ::testing::HasSubstr("####] 100% of 0.10 MiB"));
}

TEST_F(DownloadTest, ServersThatStartTogetherDownloadOnce) {
  {
    std::vector<std::jthread> servers;
    for (int i = 0; i < 4; ++i) servers.emplace_back([this] { ExpectWholeModel(); });
  }
  EXPECT_THAT(TakeWeightRanges(), SizeIs(1));
}

class WithoutLocks : public DownloadTest {
 protected:
  WithoutLocks() { flock_error = ENOSYS; }
  ~WithoutLocks() override { flock_error = 0; }

  size_t BlobCount() const {
    return std::distance(fs::directory_iterator(Repository() / "blobs"), {});
  }
};

TEST_F(WithoutLocks, ADownloadWorksAndResumes) {
  for (const int error : {ENOSYS, ENOLCK, EOPNOTSUPP}) {
    flock_error = error;
    fs::remove_all(Repository());
    SpoilWeights([](const Request& request, Reply& reply) {
      reply.cut_after = request.range.empty() ? 7 : 0;
    });
    EXPECT_THAT(Resolve(), FailsWith("downloads resume"));
    hub_.SetTamper(nullptr);
    hub_.TakeRequests();
    ExpectWholeModel();
    EXPECT_THAT(TakeWeightRanges(), ElementsAre("7-"));
    EXPECT_EQ(ReadFile(Repository() / "refs/main"), commit_);
    EXPECT_EQ(BlobCount(), files_.size());
  }
}

TEST_F(WithoutLocks, ServersThatStartTogetherSpoilNothing) {
  SpoilWeights([](const Request&, Reply& reply) { reply.cut_after = 5'000; });
  {
    std::vector<std::jthread> servers;
    for (int i = 0; i < 4; ++i) servers.emplace_back([this] { ExpectWholeModel(); });
  }
  EXPECT_EQ(BlobCount(), files_.size());
}

}  // namespace
}  // namespace nibble::test
