// Assertions on Status and StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "base/status.h"

namespace nibble::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// EXPECT_THAT(Load(), FailsWith("config.json"));
MATCHER_P(FailsWith, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return !status.ok() && std::string(status.message()).find(text) != std::string::npos;
}

}  // namespace nibble::test

#define EXPECT_OK(...) EXPECT_EQ(::nibble::test::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::nibble::test::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, ...)              \
  auto NIBBLE_JOIN(result_, __LINE__) = (__VA_ARGS__); \
  ASSERT_OK(NIBBLE_JOIN(result_, __LINE__));           \
  target = *std::move(NIBBLE_JOIN(result_, __LINE__))
