#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "backend/step.h"
#include "base/math.h"
#include "server/grammar/constraint.h"

namespace nibble::test {

// Allows about a quarter of the tokens, by a hash of all that it has accepted.
class FakeConstraint final : public Constraint {
 public:
  // Called before each mask, with the number of tokens accepted. It may block, or fail the mask.
  using Hook = std::function<absl::Status(int)>;

  explicit FakeConstraint(int vocabulary_size, Hook hook = {})
      : vocabulary_size_(vocabulary_size), hook_(std::move(hook)) {}

  std::unique_ptr<Matcher> NewMatcher() const override {
    return std::make_unique<HashMatcher>(*this);
  }

 private:
  struct HashMatcher final : Matcher {
    explicit HashMatcher(const FakeConstraint& owner) : constraint(owner) {}

    absl::StatusOr<TokenMask> NextMask() override {
      if (constraint.hook_) RETURN_IF_ERROR(constraint.hook_(accepted));
      const int size = constraint.vocabulary_size_;
      TokenMask mask(MaskWords(size));
      for (int token = 0; token < size; ++token) {
        const bool allowed = token == hash % size || RandomWord(hash, token) % 4 == 0;
        mask[token / 32] |= uint32_t{allowed} << token % 32;
      }
      return mask;
    }
    absl::Status Accept(int32_t token) override {
      hash = RandomWord(hash, token);
      ++accepted;
      return absl::OkStatus();
    }
    std::unique_ptr<Matcher> Clone() const override { return std::make_unique<HashMatcher>(*this); }

    const FakeConstraint& constraint;
    uint64_t hash = 1;
    int accepted = 0;
  };

  const int vocabulary_size_;
  const Hook hook_;
};

}  // namespace nibble::test
