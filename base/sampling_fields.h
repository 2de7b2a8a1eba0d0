// The one table of the sampling fields that a request or a generation_config.json may set. It
// drives gRPC, HTTP, the client's flags, the checkpoint's defaults and the range checks. A new
// field needs a row here, its namesake in inference.proto and in SamplingSettings, and its
// arithmetic.
#pragma once

#include <cfloat>
#include <climits>
#include <optional>
#include <string_view>

// Each row has the type, the name, the least and the most that a request may give, that range in
// words, and the help of the client's flag. It is a macro because protobuf's accessors have the
// field's name in theirs.
// clang-format off
#define NIBBLE_SAMPLING_FIELDS(FIELD)                                                      \
  FIELD(float, temperature, 0, FLT_MAX, "finite and at least 0", "0 is greedy")            \
  FIELD(int, top_k, -1, INT_MAX, "at least -1", "Keep the k likeliest tokens")             \
  FIELD(float, top_p, FLT_TRUE_MIN, 1, "above 0 and at most 1",                            \
        "Keep the likeliest tokens up to this probability")                                \
  FIELD(float, min_p, 0, 1, "from 0 to 1", "Drop tokens below this share of the likeliest") \
  FIELD(float, repetition_penalty, FLT_TRUE_MIN, FLT_MAX, "finite and above 0",            \
        "1 has no effect")                                                                 \
  FIELD(float, presence_penalty, -2, 2, "from -2 to 2", "-2 to 2")                         \
  FIELD(float, frequency_penalty, -2, 2, "from -2 to 2", "-2 to 2")
// clang-format on

namespace nibble {

// The fields that one request or one checkpoint sets. The others are empty.
struct SamplingOverrides {
#define NIBBLE_DECLARE(type, name, ...) std::optional<type> name;
  NIBBLE_SAMPLING_FIELDS(NIBBLE_DECLARE)
#undef NIBBLE_DECLARE
};

template <class T>
struct SamplingField {
  std::string_view name;
  T least, most;
  const char* range;
};

// Calls visit(field, member) for each row. `member` takes any struct with a member of the field's
// name, and returns a reference to that member.
template <class Visit>
void ForEachSamplingField(Visit visit) {
#define NIBBLE_VISIT(type, name, least, most, range, help) \
  visit(                                                   \
      SamplingField<type>{#name, least, most, range}, [](auto& of) -> auto& { return of.name; });
  NIBBLE_SAMPLING_FIELDS(NIBBLE_VISIT)
#undef NIBBLE_VISIT
}

}  // namespace nibble
