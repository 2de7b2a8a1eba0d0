#pragma once

#include "kernels/reference/expected.h"
#include "kernels/spec/recurrence.h"

namespace nibble::reference {

// The output for every token of one sequence, from position 0 and without states. Of `params`, only
// the tokens, the heads, eps and the pitches count, and of `buffers` the inputs and the weights.
// `operand_rounding` is that of the operands of a device's products: the most that any of the
// sequence's rows allowed.
Values Recurrence(const RecurrenceParams& params, const RecurrenceBuffers& buffers,
                  double operand_rounding);

}  // namespace nibble::reference
