// The life of nibble-server: it opens the ports, loads the model, and serves until a signal or a
// device fault.
#pragma once

#include <functional>

#include "server/app/flags.h"
#include "server/generation/served_model.h"

namespace nibble {

using ModelLoader = std::function<absl::StatusOr<ServedModel>(const Flags&)>;

// The body of main. It handles the process's signals, and may end the process itself.
int RunServer(int argc, char** argv, const ModelLoader& load_model);

}  // namespace nibble
