// What only the CPU promises: the same bits for any batch and thread count, and lazy memory.
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/open.h"
#include "tests/kernels/support/attention_step.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/experts.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

// The bits of the fp32 sums, with the tokens taken `batch` at a time.
std::vector<uint32_t> Multiply(Device& cpu, const MatrixSource& source, std::span<const Bf16> x,
                               int batch) {
  const auto matrix = Must(cpu.Load(source));
  const int rows = source.shape.rows, columns = source.shape.columns;
  const int tokens = std::ssize(x) / columns;
  std::vector<uint32_t> y(tokens * rows);
  for (int first = 0; first < tokens; first += batch) {
    const int count = std::min(batch, tokens - first);
    const auto spec = Must(LinearSpec::Create({count, matrix->shape(), false, FloatType::kF32}));
    Must(cpu.Execute(cpu.Compile(spec), {.x = x.subspan(first * columns, count * columns),
                                         .weights = matrix.get(),
                                         .y = std::as_writable_bytes(
                                             std::span(y).subspan(first * rows, count * rows))}));
  }
  return y;
}

TEST(CpuTest, LinearDoesNotDependOnBatchOrThreads) {
  const auto one = Must(OpenCpuDevice(1)), five = Must(OpenCpuDevice(5));
  Random random;
  for (const Storage& storage : AllStorages()) {
    const RandomMatrix matrix(storage, 150, storage.FitColumns(201), random);
    const std::vector<Bf16> x = random.Bf16s(270 * matrix.source().shape.columns);
    const std::vector<uint32_t> wanted = Multiply(*one, matrix.source(), x, 270);
    for (const int batch : {1, 7, 270}) {
      EXPECT_TRUE(Multiply(*five, matrix.source(), x, batch) == wanted)
          << storage.name() << " in batches of " << batch;
    }
  }
}

TEST(CpuTest, AttentionDoesNotDependOnChunksBatchOrThreads) {
  constexpr int kLength = 1200;
  const auto one = Must(OpenCpuDevice(1)), five = Must(OpenCpuDevice(5));
  Random random;
  // Decode reads values in place only where they fill whole panels, as those of 128 do.
  for (const AttentionHeads& heads :
       {AttentionHeads{2, 3, 40}, {2, 3, 40, 37}, {2, 3, 40, 600}, {1, 3, 128}, {1, 8, 128, 37}}) {
    const Sequence sequence(heads, kLength, random);
    const std::vector<Bf16> whole = RunAttention(*one, heads, {{&sequence, 0, kLength}}, 0)[0];

    std::vector<Chunk> chunks;
    for (int position = 0; position < kLength; position += 73) {
      chunks.push_back({&sequence, position, 1});
    }
    const int decode_rows = std::ssize(chunks);
    for (int first = 0, tokens = 1; first < kLength; first += tokens, tokens += 29) {
      chunks.push_back({&sequence, first, std::min(tokens, kLength - first)});
    }
    const auto outputs = RunAttention(*five, heads, chunks, decode_rows);
    for (size_t row = 0; row < chunks.size(); ++row) {
      const auto wanted = whole.begin() + whole.size() / kLength * chunks[row].first_position;
      EXPECT_TRUE(std::equal(outputs[row].begin(), outputs[row].end(), wanted))
          << "heads of " << heads.head_dim << ", window " << heads.window << ", row " << row
          << " at " << chunks[row].first_position;
    }
  }
}

// Of an array with a row for each token.
template <class T>
std::vector<T> Slice(const std::vector<T>& all, int tokens, int first, int count) {
  const size_t width = all.size() / tokens;
  return {all.begin() + first * width, all.begin() + (first + count) * width};
}

TEST(CpuTest, ExpertsDoNotDependOnTheWayBatchOrThreads) {
  constexpr int kTokens = 300;
  const auto one = Must(OpenCpuDevice(1)), five = Must(OpenCpuDevice(5));
  const std::vector<Storage> storages = CommonStorages();
  for (const BankStorage& storage : {BankStorage{storages, storages}, BankStorage{storages}}) {
    TestBank alone(*one, storage, 7, 150, 256);
    const TestBank shared(*five, storage, 7, 150, 256);
    for (const Spread spread : kSpreads) {
      const BankCall whole = alone.MakeCall(kTokens, 3, spread);
      const BankResult wanted = alone.RunGrouped(whole);
      for (const auto& [first, count] : {std::pair{0, kTokens}, {5, 1}, {100, 7}, {250, 50}}) {
        const auto slice = [first = first, count = count](const auto& all) {
          return Slice(all, kTokens, first, count);
        };
        const BankCall part{{{count, 7, 3}, shared.shape()},
                            slice(whole.x),
                            slice(whole.selected),
                            slice(whole.routing)};
        SCOPED_TRACE(Describe(part.params.routes, spread));
        const BankResult grouped = shared.RunGrouped(part);
        EXPECT_TRUE(shared.RunSelected(part).y == slice(wanted.y));
        EXPECT_TRUE(grouped.y == slice(wanted.y));
        EXPECT_TRUE(grouped.parts == slice(wanted.parts));
      }
    }
  }
}

TEST(CpuTest, MemoryIsCommittedOnlyWhenTouched) {
  const auto cpu = Must(OpenCpuDevice(0));
  const Array<char> array = Must(cpu->Allocate<char>(256 << 20));
  const size_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> resident(array.size() / page - 1);
  char* first_page = array.data() + (page - reinterpret_cast<uintptr_t>(array.data()) % page);
  ASSERT_EQ(mincore(first_page, resident.size() * page, resident.data()), 0);
  EXPECT_LT(std::ranges::count_if(resident, [](int flags) { return flags & 1; }),
            resident.size() / 8);
}

TEST(CpuTest, RefusesAMatrixLargerThanMemory) {
  const MatrixSource source{.shape = {1 << 23, 1 << 23}, .random = MatrixSource::Random{1, 1}};
  EXPECT_EQ(Must(OpenCpuDevice(1))->Load(source).status().code(),
            absl::StatusCode::kResourceExhausted);
}

TEST(CpuTest, RefusesABankLargerThanMemory) {
  const MatrixSource matrix{.shape = {1 << 18, 1 << 18}, .random = MatrixSource::Random{1, 1}};
  EXPECT_EQ(Must(OpenCpuDevice(1))->LoadBank({std::vector(kMaxExperts, matrix)}).status().code(),
            absl::StatusCode::kResourceExhausted);
}

TEST(CpuTest, RefusesANegativeThreadCount) {
  EXPECT_THAT(OpenCpuDevice(-1).status(), FailsWith("threads"));
}

}  // namespace
}  // namespace nibble::test
