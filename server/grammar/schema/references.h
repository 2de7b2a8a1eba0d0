#pragma once

#include <map>
#include <string>

#include "server/grammar/budget.h"
#include "server/grammar/schema/source.h"

namespace nibble::grammar {

// Finds what each $ref of one document names, by JSON Pointer, $id or $anchor.
class References {
 public:
  References(const Source& root, Budget& budget);

  // `schema` has a $ref.
  absl::StatusOr<Source> Target(const Source& schema) const;

 private:
  void Scan(const Json& json, std::string& path, const std::string* base, bool holds_names);

  const Source root_;
  Budget& budget_;
  std::map<std::string, Source> named_;              // The keys are URIs, with any anchor.
  std::map<const Json*, const std::string*> bases_;  // This gives the base URI of each $ref.
};

}  // namespace nibble::grammar
