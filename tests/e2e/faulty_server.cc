// nibble-server, with a device that does as the file named by FAULT_FILE says: while that holds
// "hang" no step starts, and with "fail" the next one fails.
#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "server/app/load_model.h"
#include "server/app/run.h"

namespace nibble {
namespace {

std::string ReadFault() {
  const char* path = std::getenv("FAULT_FILE");
  std::string fault;
  if (path != nullptr) std::ifstream(path) >> fault;
  return fault;
}

class FaultyBackend final : public Backend {
 public:
  explicit FaultyBackend(std::shared_ptr<Backend> real) : real_(std::move(real)) {}

  const Capacity& capacity() const override { return real_->capacity(); }
  const BackendInfo& info() const override { return real_->info(); }
  absl::Status Forward(const StepPlan& plan) override {
    while (ReadFault() == "hang") absl::SleepFor(absl::Milliseconds(5));
    if (ReadFault() == "fail") return absl::InternalError("an illegal memory access");
    return real_->Forward(plan);
  }
  absl::Status Sample(std::span<const RowMask> masks) override { return real_->Sample(masks); }
  absl::StatusOr<std::optional<MaskedDrafts>> Drafts() override { return real_->Drafts(); }
  absl::StatusOr<bool> IdleUntilSample() override { return real_->IdleUntilSample(); }
  absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) override {
    return real_->Wait(deadline);
  }

 private:
  const std::shared_ptr<Backend> real_;
};

absl::StatusOr<ServedModel> LoadFaultyModel(const Flags& flags) {
  ASSIGN_OR_RETURN(ServedModel model, LoadModel(flags));
  model.backend = std::make_unique<FaultyBackend>(std::move(model.backend));
  return model;
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) { return nibble::RunServer(argc, argv, nibble::LoadFaultyModel); }
