#include "backend/checkpoint/banks.h"

#include <array>
#include <string>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/interleaved_banks.h"
#include "base/check.h"

namespace nibble {
namespace {

enum Part { kGate, kUp, kDown };

// The tensors of gate, up and down, after the name of the module that holds the experts. "#" is an
// expert's number, and a tensor without one stacks all experts. If gate and up are one tensor, each
// expert's gate comes before its up.
using BankLayout = std::array<const char*, 3>;
constexpr BankLayout kLayouts[] = {
    // transformers 5, and bitsandbytes over it.
    {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"},
    // transformers 4.
    {"experts.#.gate_proj.weight", "experts.#.up_proj.weight", "experts.#.down_proj.weight"},
    {"experts.#.w1.weight", "experts.#.w3.weight", "experts.#.w2.weight"},
    {"input_linear.weight", "input_linear.weight", "output_linear.weight"},
    // mlx-lm.
    {"switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight", "switch_mlp.down_proj.weight"},
    {"experts.switch_glu.gate_proj.weight", "experts.switch_glu.up_proj.weight",
     "experts.switch_glu.down_proj.weight"},
    {"experts.gate_proj.weight", "experts.up_proj.weight", "experts.down_proj.weight"},
};

// The full tensor names of gate, up and down in one layout.
using Names = std::array<std::string, 3>;

std::string NameOfExpert(const std::string& name, int expert) {
  return absl::StrReplaceAll(name, {{"#", absl::StrCat(expert)}});
}

// Finds the layout from any one tensor of it, so that a later error can name the tensor that is
// missing.
Names FindLayout(const TensorTable& tensors, const TensorNames& names, const BankSpec& spec) {
  const size_t end = spec.name.rfind("experts.");
  NIBBLE_CHECK(end != std::string::npos);
  const std::vector<std::string> modules = names.Spellings(spec.name.substr(0, end));
  const auto names_of = [](const std::string& module, const BankLayout& layout) {
    return Names{module + layout[kGate], module + layout[kUp], module + layout[kDown]};
  };
  for (int expert = 0; expert < spec.shape.experts; ++expert) {
    for (const std::string& module : modules) {
      for (const BankLayout& layout : kLayouts) {
        for (const char* part : layout) {
          if (FindWeights(tensors, module + NameOfExpert(part, expert)))
            return names_of(module, layout);
        }
      }
    }
  }
  return names_of(modules[0], kLayouts[0]);  // Interleaved MXFP4 has names that derive from these.
}

// Reads the gate, up or down matrix of every expert, from one stacked tensor or from one tensor
// each.
absl::StatusOr<std::vector<MatrixSource>> ReadPart(const TensorTable& tensors,
                                                   const Conventions& conventions,
                                                   const std::string& name, const BankShape& shape,
                                                   DecodedScales& decoded) {
  if (name.find('#') == std::string::npos)
    return ReadStack(tensors, conventions, name, shape, 1, decoded);
  std::vector<MatrixSource> matrices(shape.experts);
  for (int expert = 0; expert < shape.experts; ++expert) {
    ASSIGN_OR_RETURN(matrices[expert], ReadMatrix(tensors, conventions, NameOfExpert(name, expert),
                                                  {shape.rows, shape.columns}));
  }
  return matrices;
}

// Reads the biases beside the gate and the up, or beside the down, as BankSource has them.
absl::StatusOr<std::vector<float>> ReadBiases(const TensorTable& tensors,
                                              std::span<const std::string> parts,
                                              const BankShape& shape) {
  std::vector<float> biases(shape.bias_count());
  for (size_t part = 0; part < parts.size(); ++part) {
    const std::string name = absl::StrCat(absl::StripSuffix(parts[part], ".weight"), ".bias");
    const bool is_stack = name.find('#') == std::string::npos;
    std::vector<int64_t> stored_shape = {shape.rows};
    if (is_stack) stored_shape.insert(stored_shape.begin(), shape.experts);
    for (int first = 0; first < (is_stack ? 1 : shape.experts); ++first) {
      ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(NameOfExpert(name, first)));
      ASSIGN_OR_RETURN(const std::vector<float> values, ReadFloats(*tensor, stored_shape));
      for (size_t i = 0; i < values.size(); ++i) {
        const size_t expert = first + i / shape.rows;
        biases[(expert * parts.size() + part) * shape.rows + i % shape.rows] = values[i];
      }
    }
  }
  return biases;
}

absl::StatusOr<BankSource> ReadLayout(const TensorTable& tensors, const Conventions& conventions,
                                      const Names& layout, const BankSpec& spec,
                                      DecodedScales& decoded) {
  BankSource bank;
  if (!spec.shape.gated) {
    ASSIGN_OR_RETURN(bank.experts,
                     ReadPart(tensors, conventions, layout[kDown], spec.shape, decoded));
  } else if (layout[kGate] != layout[kUp]) {
    ASSIGN_OR_RETURN(bank.experts,
                     ReadPart(tensors, conventions, layout[kGate], spec.shape, decoded));
    ASSIGN_OR_RETURN(bank.up, ReadPart(tensors, conventions, layout[kUp], spec.shape, decoded));
  } else {
    ASSIGN_OR_RETURN(const std::vector<MatrixSource> halves,
                     ReadStack(tensors, conventions, layout[kGate], spec.shape, 2, decoded));
    for (size_t index = 0; index < halves.size(); ++index) {
      (index % 2 == 0 ? bank.experts : bank.up).push_back(halves[index]);
    }
  }
  if (spec.shape.biased) {
    const std::span<const std::string> parts(layout);
    ASSIGN_OR_RETURN(
        bank.biases,
        ReadBiases(tensors, spec.shape.gated ? parts.first(2) : parts.last(1), spec.shape));
  }
  return bank;
}

}  // namespace

absl::StatusOr<BankSource> ReadBank(const TensorTable& tensors, const Conventions& conventions,
                                    const TensorNames& names, const BankSpec& spec,
                                    DecodedScales& decoded) {
  const Names layout = FindLayout(tensors, names, spec);
  const bool is_fused = layout[kGate] == layout[kUp];
  ASSIGN_OR_RETURN(
      BankSource bank,
      spec.interleaved && is_fused
          ? ReadInterleavedBank(tensors, layout[spec.shape.gated ? kGate : kDown], spec.shape)
          : ReadLayout(tensors, conventions, layout, spec, decoded));
  RETURN_IF_ERROR(InContext(spec.name, bank.Validate()));
  return bank;
}

}  // namespace nibble
