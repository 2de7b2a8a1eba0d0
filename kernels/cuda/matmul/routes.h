// How a matrix product of an MoE layer finds its tokens and their experts. kernels/spec/experts.h
// defines picks, assignments and banks.
#pragma once

#include <cstdint>

#include "base/host_device.h"
#include "kernels/spec/experts.h"

namespace nibble::cuda {

enum class Routed {
  kNo,        // The product has one matrix for all tokens.
  kSelected,  // Each assignment is a product of its own, and a row of the output.
  kReduced,   // Likewise, but a token's picks are weighted and added up into one row.
  kGrouped,   // The assignments are sorted by expert, and each expert multiplies all of its own.
};

// The sizes that a routed product is planned for.
struct ExpertWork {
  Routed routed;
  int tokens, top_k, experts;
  // If this is set, all three kinds of routing sum in the same order, and so give the same bits.
  bool few_tokens;
};

// A router whose mixture may have its shared expert as the last of its banks. Every token then has
// that as one more pick, and one more score, whose sigmoid is the pick's weight.
struct Router : RouterParams {
  bool has_shared = false;

  // The sizes of its buffers, and of all that follows it.
  NIBBLE_HD Routes all_routes() const {
    return {routes.tokens, routes.experts + has_shared, routes.top_k + has_shared};
  }
};

// The routes in device memory. The default value is that of an unrouted product.
struct ExpertRoutes {
  ExpertRoutes() = default;

  // `selected` and `weights` are [tokens][top_k], as the router wrote them.
  static ExpertRoutes Selected(const Routes& sizes, const int32_t* selected) {
    ExpertRoutes routes(Routed::kSelected, sizes);
    routes.selected = selected;
    return routes;
  }
  static ExpertRoutes Reduced(const Routes& sizes, const int32_t* selected, const float* weights) {
    ExpertRoutes routes(Routed::kReduced, sizes);
    routes.selected = selected;
    routes.weights = weights;
    return routes;
  }
  // `offsets` and `sources` are as ExpertSort wrote them.
  static ExpertRoutes Grouped(const Routes& sizes, const int32_t* offsets, const int32_t* sources) {
    ExpertRoutes routes(Routed::kGrouped, sizes);
    routes.offsets = offsets;
    routes.sources = sources;
    return routes;
  }

  // These two are for the GEMV, and the only routes that it takes. It finds the top-k itself from
  // the router's `scores`, which are [tokens][experts]. The first writes its picks to `chosen`.
  static ExpertRoutes SelectedByScores(const Router& router, const float* scores, int32_t* chosen) {
    ExpertRoutes routes = ReducedByScores(router, scores, nullptr);
    routes.routed = Routed::kSelected;
    routes.chosen = chosen;
    return routes;
  }
  static ExpertRoutes ReducedByScores(const Router& router, const float* scores,
                                      const float* scales) {
    ExpertRoutes routes(Routed::kReduced, router.all_routes());
    routes.has_shared = router.has_shared;
    routes.scores = scores;
    routes.weights = router.scaled ? scales : nullptr;
    routes.renormalize = router.renormalize;
    return routes;
  }

  // Whether a kernel must pass its PDL wait before it knows which weights to load.
  NIBBLE_HD bool need_pdl_wait() const { return routed != Routed::kNo && !readable_early; }

  // What the GEMV reads comes first, in as few lines of the constant cache as may be.
  Routed routed = Routed::kNo;
  int top_k = 0, experts = 0;
  // Whether x has a row for each token, as a gate/up product's has, and not for each assignment.
  // The GEMV ignores this: its x is by token for kSelected, and by assignment for kReduced.
  bool x_by_token = false;
  // Whether x is a copy of those rows in the order of `sources`, while the norm is still by token.
  // Only the whole-SM wgmma kernel takes such a copy.
  bool x_is_gathered = false;
  // Whether the routes, and so the weights, may be read before the PDL wait
  // (kernels/spec/early_read.h). They may if the previous kernel is a product with the same routes.
  bool readable_early = false;
  // Whether kReduced rounds each pick's product to bf16 before it is weighted. The GEMV always
  // does.
  bool rounds_parts = false;
  bool renormalize = false, has_shared = false;
  // [experts][rows], or null. A kReduced product adds these before it weighs its picks. Only the
  // GEMV takes them. The other kinds of product have theirs in the epilogue.
  const float* pick_biases = nullptr;
  const float* scores = nullptr;
  int32_t* chosen = nullptr;
  const float* weights = nullptr;  // In routes by scores, these are RouterBuffers::scales, if any.
  // If the launch has only some of the experts, this gives each expert's index among its matrices,
  // or -1 to skip it.
  const int32_t* indices = nullptr;
  const int32_t* selected = nullptr;
  const int32_t *offsets = nullptr, *sources = nullptr;

 private:
  ExpertRoutes(Routed kind, const Routes& sizes)
      : routed(kind), top_k(sizes.top_k), experts(sizes.experts) {}
};

}  // namespace nibble::cuda
