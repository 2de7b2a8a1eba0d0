#include "backend/runtime/blocks/expert_banks.h"

namespace nibble {
namespace {

// The two products of a pass, and the parts of the scratch that either kind of kernel takes.
struct Products {
  Products(const ExpertBanks& banks, const Scratch& scratch, size_t input_elements)
      : routes(banks.RoutesOf(static_cast<int>(input_elements / banks.gate_up->shape().columns))),
        gate_up{routes, banks.gate_up->shape(), banks.activation},
        down{routes, banks.down->shape(), banks.activation},
        selected(scratch.selected.first(routes.assignments())),
        routing(scratch.routing.first(routes.assignments())),
        gated(scratch.gated.first(routes.assignments() * gate_up.bank.rows)),
        gate_up_workspace(scratch.workspace.first(gate_up.workspace_bytes())),
        down_workspace(scratch.workspace.first(down.workspace_bytes())) {}

  Routes routes;
  BankProduct gate_up, down;
  std::span<const int32_t> selected;
  std::span<const float> routing;
  std::span<Bf16> gated;
  std::span<std::byte> gate_up_workspace, down_workspace;
};

SelectedOperations Selected(const ExpertBanks& banks, const Scratch& scratch,
                            std::span<const Bf16> x, std::span<Bf16> y) {
  const Products p(banks, scratch, x.size());
  return {{{p.gate_up}, {x, p.selected, banks.gate_up.get(), p.gate_up_workspace, p.gated}},
          {{p.down}, {p.gated, p.selected, p.routing, banks.down.get(), p.down_workspace, y}}};
}

GroupedOperations Grouped(const ExpertBanks& banks, const Scratch& scratch, std::span<const Bf16> x,
                          std::span<Bf16> y) {
  const Products p(banks, scratch, x.size());
  const auto [selected, offsets, sources, places] = banks.SortBuffers(scratch, p.routes.tokens);
  const std::span<float> parts = scratch.parts.first(p.routes.assignments() * p.down.bank.rows);
  return {{{p.gate_up},
           {x, offsets, sources, banks.gate_up.get(), p.gate_up_workspace,
            std::as_writable_bytes(p.gated)}},
          {{p.down},
           {p.gated, offsets, /*sources=*/{}, banks.down.get(), p.down_workspace,
            std::as_writable_bytes(parts)}},
          {{p.routes, p.down.bank.rows}, {parts, places, p.routing, y}}};
}

absl::Status ExecuteAll(Device& device, const MixtureOperations& operations) {
  return ForEachOperation(operations, [&](const auto& operation) {
    return Execute(device, operation.params, operation.buffers);
  });
}

int TokensOf(const ExpertBanks& banks, std::span<const Bf16> x) {
  return static_cast<int>(x.size() / banks.gate_up->shape().columns);
}

}  // namespace

absl::Status ExpertBanks::Run(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                              std::span<Bf16> y) const {
  return grouped(TokensOf(*this, x)) ? RunGrouped(device, scratch, x, y)
                                     : RunSelected(device, scratch, x, y);
}

absl::Status ExpertBanks::RunSelected(Device& device, const Scratch& scratch,
                                      std::span<const Bf16> x, std::span<Bf16> y) const {
  return ExecuteAll(device, Selected(*this, scratch, x, y));
}

absl::Status ExpertBanks::RunGrouped(Device& device, const Scratch& scratch,
                                     std::span<const Bf16> x, std::span<Bf16> y) const {
  const int tokens = TokensOf(*this, x);
  RETURN_IF_ERROR(
      Execute(device, ExpertSortParams{RoutesOf(tokens)}, SortBuffers(scratch, tokens)));
  return ExecuteAll(device, Grouped(*this, scratch, x, y));
}

ExpertSortBuffers ExpertBanks::SortBuffers(const Scratch& scratch, int tokens) const {
  const Routes routes = RoutesOf(tokens);
  const size_t assignments = routes.assignments();
  return {scratch.selected.first(assignments), scratch.offsets.first(routes.experts + 1),
          scratch.sources.first(assignments), scratch.places.first(assignments)};
}

MixtureOperations ExpertBanks::Operations(const Scratch& scratch, std::span<const Bf16> x,
                                          std::span<Bf16> y) const {
  if (grouped(TokensOf(*this, x))) return Grouped(*this, scratch, x, y);
  return Selected(*this, scratch, x, y);
}

}  // namespace nibble
