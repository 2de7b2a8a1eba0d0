#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/anthropic/request.h"
#include "server/api/exchange.h"
#include "server/api/json_writer.h"

namespace nibble::anthropic {

// Anthropic's ErrorShape.
std::string ErrorJson(const ApiError& error);

// Writes the answer of /v1/messages as content blocks.
//
// A call is told only once it is whole. Clients complete a block's partial JSON by themselves, and
// would run a call that broke off.
class MessageWriter final : public AnswerWriter {
 public:
  MessageWriter(const Request& request, const ServedModel& model);

  std::string Add(int prompt, const Delta& delta, const Generation& from) override;
  std::string Finish() override;
  std::string Fail(const ApiError& error) override;
  int64_t held_bytes() const override;

 private:
  enum class Block { kNone, kThinking, kText };

  void BeginText(Block block);
  void AddText(Block block, const std::string& text);
  void EndText();
  void AddCall(const ToolCall& call);
  void EndBlock(std::string_view block);

  // These do nothing unless the answer is a stream. `members` follow the type.
  void Emit(std::string_view type, std::string_view members);
  void EmitStart(std::string_view block);
  void EmitDelta(std::string_view type, std::string_view key, std::string_view text);
  // `stop` has the members that tell why it ended.
  std::string Message(std::string_view stop, const Usage& usage) const;
  std::string_view StopReason() const;

  const Request& request_;
  const std::string model_name_;
  const int max_context_;

  std::string events_;  // Not yet returned.
  bool started_ = false;
  JsonWriter blocks_;  // Those that are complete, of an answer that is sent whole.
  int block_count_ = 0;
  Block open_ = Block::kNone;
  std::string open_text_;  // What is still needed of the open block.
  Completion completion_;
};

}  // namespace nibble::anthropic
