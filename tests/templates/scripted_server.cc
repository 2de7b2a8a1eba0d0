// nibble-server, with a model that says the token ids in the file named by SCRIPT_FILE, as far as
// its masks let it. The file is read anew for each request.
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <memory>

#include "server/app/load_model.h"
#include "server/app/run.h"
#include "tests/server/engine/fake_backend.h"

namespace nibble {
namespace {

class ScriptedBackend final : public test::FakeBackend {
 public:
  using FakeBackend::FakeBackend;

  absl::Status Forward(const StepPlan& plan) override {
    if (const char* path = std::getenv("SCRIPT_FILE"); path != nullptr && !plan.resets.empty()) {
      std::ifstream file(path);
      Script({std::istream_iterator<TokenId>(file), std::istream_iterator<TokenId>()});
    }
    return FakeBackend::Forward(plan);
  }
};

absl::StatusOr<ServedModel> LoadScriptedModel(const Flags& flags) {
  ASSIGN_OR_RETURN(ServedModel model, LoadModel(flags));
  const int context = flags.backend.max_context > 0 ? flags.backend.max_context : 8192;
  const Capacity capacity{.pages = context / 16,
                          .page_tokens = 16,
                          .slots = 2,
                          .max_context = context,
                          .max_batch_tokens = 8192};
  model.backend = std::make_unique<ScriptedBackend>(capacity, model.tokenizer->size());
  return model;
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) { return nibble::RunServer(argc, argv, nibble::LoadScriptedModel); }
