// The one list of a device's plain kernels.
//
// A kernel is named by its parameter type, which has `Validate()`, a `kName` for errors, and a
// `Buffers` type whose `Check` compares each buffer's size with the parameters.
#pragma once

#include <variant>

#include "kernels/spec/adapters.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/drafting.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/linear.h"
#include "kernels/spec/lookup.h"
#include "kernels/spec/recurrence.h"
#include "kernels/spec/rope.h"
#include "kernels/spec/sampling.h"
#include "kernels/spec/speculation.h"
#include "kernels/spec/vision.h"

namespace nibble {

// One call of a kernel.
template <class Params>
struct Operation {
  Params params;
  typename Params::Buffers buffers;
};

template <class... Params>
using OperationOf = std::variant<Operation<Params>...>;

using AnyOperation = OperationOf<
    ConvertParams, RmsNormParams, GatedActivationParams, AddParams, GatherParams, RopeParams,
    LinearPlan, EmbeddingParams, LowRankParams, TakeRowsParams, CacheAppendParams, AttentionParams,
    SigmoidGateParams, RecurrenceParams, SampleParams, ScoreParams, SoftCapParams, RouterParams,
    RoutePatternParams, ExpertSortParams, SelectedGateUpParams, SelectedReduceParams,
    GroupedLinearParams, ExpertCombineParams, CopyRowsParams, RecurrenceCommitParams,
    PlaceRowsParams, AcceptParams, RememberTokensParams, LookupParams, JoinParams, AppendKeysParams,
    BlockConvolutionParams, SelectDraftsParams, KeepClustersParams, PatchesParams,
    AddPositionsParams, LayerNormParams, GeluParams, ClampParams, AxialRopeParams, PoolParams>;

}  // namespace nibble
