#include "kernels/spec/experts.h"

#include <climits>

#include "base/math.h"
#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {
namespace {

absl::Status CheckExpertCount(const char* kernel, int64_t experts) {
  RETURN_IF_ERROR(CheckExtents(kernel, {{"experts", experts}}));
  if (experts <= kMaxExperts) return absl::OkStatus();
  return Invalid(kernel, ": experts must be at most ", kMaxExperts, ", but is ", experts);
}

// Of an array with a row for each assignment.
absl::Status CheckWidth(const char* kernel, const Routes& routes, Extent width) {
  return CheckExtents(kernel, {{"tokens", routes.tokens}, {"top_k", routes.top_k}, width});
}

absl::Status CheckMembers(const char* name, const std::vector<MatrixSource>& members,
                          const BankShape& bank) {
  for (size_t expert = 0; expert < members.size(); ++expert) {
    const MatrixShape& shape = members[expert].shape;
    if (const absl::Status status = members[expert].Validate(); !status.ok()) {
      return Invalid("bank: ", name, "[", expert, "]: ", status.message());
    }
    if (shape.rows != bank.rows || shape.columns != bank.columns) {
      return Invalid("bank: ", name, "[", expert, "] is ", shape.rows, " x ", shape.columns,
                     ", but experts[0] is ", bank.rows, " x ", bank.columns);
    }
  }
  return absl::OkStatus();
}

std::string Describe(const BankShape& bank) {
  return absl::StrCat(bank.experts, bank.gated ? " gated" : " ungated", " experts of ", bank.rows,
                      " x ", bank.columns, bank.biased ? " with biases" : "");
}

}  // namespace

absl::Status Routes::Validate() const {
  // An assignment's index is an int32.
  RETURN_IF_ERROR(CheckExtents("routes", {{"tokens", tokens}, {"top_k", top_k}}, INT_MAX));
  RETURN_IF_ERROR(CheckExpertCount("routes", experts));
  if (top_k > experts) {
    return Invalid("routes: top_k (", top_k, ") must not be above experts (", experts, ")");
  }
  if (top_k > kMaxTopK) {
    return Invalid("routes: top_k must be at most ", kMaxTopK, ", but is ", top_k);
  }
  return absl::OkStatus();
}

absl::Status BankShape::Validate() const {
  RETURN_IF_ERROR(CheckExpertCount("bank", experts));
  return CheckExtents("bank", {{"experts", experts}, {"rows", rows}, {"columns", columns}});
}

absl::Status BankSource::Validate() const {
  RETURN_IF_ERROR(CheckExpertCount("bank", std::ssize(experts)));
  if (!up.empty() && up.size() != experts.size()) {
    return Invalid("bank: 'up' has ", up.size(), " matrices, but there are ", experts.size(),
                   " experts");
  }
  RETURN_IF_ERROR(CheckMembers("experts", experts, shape()));
  RETURN_IF_ERROR(CheckMembers("up", up, shape()));
  RETURN_IF_ERROR(shape().Validate());
  return CheckBuffers("bank", {{"biases", biases.size(), shape().bias_count()}});
}

BankShape BankSource::shape() const {
  if (experts.empty()) return {};
  const MatrixShape& first = experts.front().shape;
  return {static_cast<int>(experts.size()), first.rows, first.columns, !up.empty(),
          !biases.empty()};
}

absl::Status CheckBank(const char* kernel, const Bank* bank, const BankShape& expected) {
  if (bank == nullptr) return Invalid(kernel, ": buffer 'bank' is null");
  if (bank->shape() == expected) return absl::OkStatus();
  return Invalid(kernel, ": buffer 'bank' has ", Describe(bank->shape()), ", but needs ",
                 Describe(expected));
}

absl::Status RouterParams::Validate() const { return routes.Validate(); }

size_t RouterParams::output_elements() const { return routes.assignments(); }

absl::Status RouterBuffers::Check(const RouterParams& params) const {
  const Routes& routes = params.routes;
  const size_t count = params.output_elements(), scale_count = params.scaled ? routes.experts : 0;
  return CheckBuffers(params.kName,
                      {{"scores", scores.size(), Elements(routes.tokens, routes.experts)},
                       {"scales", scales.size(), scale_count},
                       {"selected", selected.size(), count},
                       {"routing", routing.size(), count}});
}

absl::Status RoutePatternParams::Validate() const { return routes.Validate(); }

size_t RoutePatternParams::output_elements() const { return routes.assignments(); }

absl::Status RoutePatternBuffers::Check(const RoutePatternParams& params) const {
  const size_t count = params.output_elements();
  return CheckBuffers(params.kName,
                      {{"selected", selected.size(), count}, {"routing", routing.size(), count}});
}

absl::Status ExpertSortParams::Validate() const { return routes.Validate(); }

size_t ExpertSortParams::output_elements() const { return routes.assignments(); }

absl::Status ExpertSortBuffers::Check(const ExpertSortParams& params) const {
  const size_t count = params.output_elements(), offset_count = params.routes.experts + 1;
  return CheckBuffers(params.kName, {{"selected", selected.size(), count},
                                     {"offsets", offsets.size(), offset_count},
                                     {"sources", sources.size(), count},
                                     {"places", places.size(), count}});
}

absl::Status BankProduct::Validate() const {
  RETURN_IF_ERROR(routes.Validate());
  RETURN_IF_ERROR(bank.Validate());
  if (bank.experts != routes.experts) {
    return Invalid("bank: it has ", bank.experts, " experts, but the routes are over ",
                   routes.experts);
  }
  RETURN_IF_ERROR(CheckWidth("bank", routes, {"rows", bank.rows}));
  return CheckWidth("bank", routes, {"columns", bank.columns});
}

size_t BankProduct::workspace_bytes() const {
  const size_t rows = bank.rows;
  return routes.assignments() * (4 * rows + 2 * RoundUp<size_t>(bank.columns, 64)) + 256;
}

absl::Status SelectedGateUpParams::Validate() const {
  RETURN_IF_ERROR(BankProduct::Validate());
  return bank.gated ? absl::OkStatus() : Invalid("selected gate/up: the bank must be gated");
}

size_t SelectedGateUpParams::output_elements() const { return routes.assignments() * bank.rows; }

absl::Status SelectedGateUpBuffers::Check(const SelectedGateUpParams& params) const {
  RETURN_IF_ERROR(CheckBank(params.kName, bank, params.bank));
  return CheckBuffers(params.kName,
                      {{"x", x.size(), Elements(params.routes.tokens, params.bank.columns)},
                       {"selected", selected.size(), params.routes.assignments()},
                       {"workspace", workspace.size(), params.workspace_bytes()},
                       {"y", y.size(), params.output_elements()}});
}

absl::Status SelectedReduceParams::Validate() const {
  RETURN_IF_ERROR(BankProduct::Validate());
  return bank.gated ? Invalid("selected reduce: the bank must not be gated") : absl::OkStatus();
}

size_t SelectedReduceParams::output_elements() const {
  return static_cast<size_t>(routes.tokens) * bank.rows;
}

absl::Status SelectedReduceBuffers::Check(const SelectedReduceParams& params) const {
  const size_t count = params.routes.assignments();
  RETURN_IF_ERROR(CheckBank(params.kName, bank, params.bank));
  return CheckBuffers(params.kName, {{"x", x.size(), count * params.bank.columns},
                                     {"selected", selected.size(), count},
                                     {"routing", routing.size(), count},
                                     {"workspace", workspace.size(), params.workspace_bytes()},
                                     {"y", y.size(), params.output_elements()}});
}

absl::Status GroupedLinearParams::Validate() const { return BankProduct::Validate(); }

size_t GroupedLinearParams::output_bytes() const {
  return routes.assignments() * bank.rows * (bank.gated ? sizeof(Bf16) : sizeof(float));
}

absl::Status GroupedLinearBuffers::Check(const GroupedLinearParams& params) const {
  const BankShape& shape = params.bank;
  const size_t count = params.routes.assignments(), offset_count = shape.experts + 1;
  const size_t inputs = shape.gated ? params.routes.tokens : count;
  RETURN_IF_ERROR(CheckBank(params.kName, bank, shape));
  return CheckBuffers(params.kName, {{"x", x.size(), inputs * shape.columns},
                                     {"offsets", offsets.size(), offset_count},
                                     {"sources", sources.size(), shape.gated ? count : 0},
                                     {"workspace", workspace.size(), params.workspace_bytes()},
                                     {"y", y.size(), params.output_bytes()}});
}

absl::Status ExpertCombineParams::Validate() const {
  RETURN_IF_ERROR(routes.Validate());
  return CheckWidth("expert combine", routes, {"columns", columns});
}

size_t ExpertCombineParams::output_elements() const {
  return static_cast<size_t>(routes.tokens) * columns;
}

absl::Status ExpertCombineBuffers::Check(const ExpertCombineParams& params) const {
  const size_t count = params.routes.assignments();
  return CheckBuffers(params.kName, {{"parts", parts.size(), count * params.columns},
                                     {"places", places.size(), count},
                                     {"routing", routing.size(), count},
                                     {"y", y.size(), params.output_elements()}});
}

}  // namespace nibble
