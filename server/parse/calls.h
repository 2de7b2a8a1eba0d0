#pragma once

#include <string_view>
#include <vector>

#include "server/parse/tools.h"
#include "server/template/conversation.h"

namespace nibble {

// Reads what stands between a call's markers. Its start tells the forms apart:
//
//   {"name": "f", "arguments": {"x": 1}}                  or "parameters", or a list of these
//   <function=f><parameter=x>1</parameter></function>     Qwen
//   f[ARGS]{"x": 1}                                       Mistral
//   call:f{x:1,y:<|"|>text<|"|>}                          Gemma 4
//
// The calls have no ids. There are none unless all of `body` is calls of these tools.
std::vector<ToolCall> ReadCalls(std::string_view body, const Tools& tools);

}  // namespace nibble
