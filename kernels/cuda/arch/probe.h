#pragma once

namespace nibble::cuda {

// Whether the code that the current GPU loaded was compiled for sm_90a. Plain sm_90 has no wgmma.
bool KernelsHaveWgmma();

}  // namespace nibble::cuda
