// What a kernel may read early, which means before its PDL wait. This header holds no code: it is
// the one statement of the rules, to which each flag with "readable" in its name refers.
//
// On CUDA a kernel starts while its predecessor, and perhaps several kernels before that, still
// run. Only PdlWait tells it that they have ended. So:
//
// 1. Every kernel calls PdlWait before it ends, which keeps the whole chain of kernels in order.
// 2. Before the wait it writes no global memory, and reads only what the table allows.
// 3. It never reads what a kernel writes through __ldg or a `const __restrict__` pointer, because
//    the compiler may move such a load above the wait.
//
// A copy does not overlap with kernels, and every step begins with an upload. Whatever was written
// before that upload is therefore readable early throughout the step. PlaceRowsParams does not
// overlap with later kernels either, so what it writes counts as uploaded.
//
//   Data                        Readable early if                        Because
//   --------------------------  --------------------------------------- ---------------------------
//   Weights, RoPE frequencies   always                                   No step writes them.
//   Positions, slot mappings,   always                                   Only the upload writes
//   sampling rows, adapter                                               them.
//   groups
//   Attention's rows, page      Attention::history_readable_early        The upload or an earlier
//   tables and earlier keys                                              step wrote them.
//   A recurrence's rows, page   RecurrenceParams::states_readable_early  The upload or an earlier
//   tables and starting states                                           step wrote them.
//   A mixture's routes          ExpertRoutes::readable_early             The previous kernel waited
//                                                                        for them before it
//                                                                        released its dependents.
//   An adapted product's input  Gemm::x_readable_signal is on            The adapter's first kernel
//                                                                        waited for it, and then
//                                                                        set the signal.
//
// The signal is the one exception to rule 2: the adapter's kernel turns it off before its own wait.
// A flag that is off is always safe, and only costs time. The CPU ignores them all.
#pragma once
