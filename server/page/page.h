// The chat page. It is a client of /v1 like any other, and its files are inside the program.
#pragma once

#include "server/http/service.h"

namespace nibble {

// Adds the page at /, and its scripts and styles below /page/.
void AddPageRoutes(HttpRoutes& routes);

}  // namespace nibble
