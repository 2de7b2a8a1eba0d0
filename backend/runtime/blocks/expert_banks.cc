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

}  // namespace

absl::Status ExpertBanks::Run(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                              std::span<Bf16> y) const {
  const auto tokens = static_cast<int>(x.size() / gate_up->shape().columns);
  return grouped(tokens) ? RunGrouped(device, scratch, x, y) : RunSelected(device, scratch, x, y);
}

absl::Status ExpertBanks::RunSelected(Device& device, const Scratch& scratch,
                                      std::span<const Bf16> x, std::span<Bf16> y) const {
  const Products p(*this, scratch, x.size());
  RETURN_IF_ERROR(
      Execute(device, SelectedGateUpParams{p.gate_up},
              SelectedGateUpBuffers{x, p.selected, gate_up.get(), p.gate_up_workspace, p.gated}));
  return Execute(
      device, SelectedReduceParams{p.down},
      SelectedReduceBuffers{p.gated, p.selected, p.routing, down.get(), p.down_workspace, y});
}

absl::Status ExpertBanks::RunGrouped(Device& device, const Scratch& scratch,
                                     std::span<const Bf16> x, std::span<Bf16> y) const {
  const auto tokens = static_cast<int>(x.size() / gate_up->shape().columns);
  RETURN_IF_ERROR(
      Execute(device, ExpertSortParams{RoutesOf(tokens)}, SortBuffers(scratch, tokens)));
  return RunSorted(device, scratch, x, y);
}

ExpertSortBuffers ExpertBanks::SortBuffers(const Scratch& scratch, int tokens) const {
  const Routes routes = RoutesOf(tokens);
  const size_t assignments = routes.assignments();
  return {scratch.selected.first(assignments), scratch.offsets.first(routes.experts + 1),
          scratch.sources.first(assignments), scratch.places.first(assignments)};
}

absl::Status ExpertBanks::RunSorted(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                                    std::span<Bf16> y) const {
  const Products p(*this, scratch, x.size());
  const auto [selected, offsets, sources, places] = SortBuffers(scratch, p.routes.tokens);
  const std::span<float> parts = scratch.parts.first(p.routes.assignments() * p.down.bank.rows);
  RETURN_IF_ERROR(
      Execute(device, GroupedLinearParams{p.gate_up},
              GroupedLinearBuffers{x, offsets, sources, gate_up.get(), p.gate_up_workspace,
                                   std::as_writable_bytes(p.gated)}));
  RETURN_IF_ERROR(Execute(device, GroupedLinearParams{p.down},
                          GroupedLinearBuffers{p.gated, offsets, /*sources=*/{}, down.get(),
                                               p.down_workspace, std::as_writable_bytes(parts)}));
  return Execute(device, ExpertCombineParams{p.routes, p.down.bank.rows},
                 ExpertCombineBuffers{parts, places, p.routing, y});
}

}  // namespace nibble
