#pragma once

#include <cstdint>
#include <ctime>
#include <string>
#include <string_view>

#include "server/api/exchange.h"
#include "server/api/json_writer.h"
#include "server/openai/response_request.h"

namespace nibble::openai {

// Writes the answer of /v1/responses as a list of output items, and keeps it in the store. A stream
// tells each item as it grows, and ends with the same object that a whole answer is.
//
// A call is told only once it is whole. Agents run every call item that they see, so the pieces of
// one that breaks off must not make an item.
class ResponseObjectWriter final : public AnswerWriter {
 public:
  // It takes the request's history when it finishes.
  ResponseObjectWriter(ResponseRequest& request, const ServedModel& model);

  std::string Add(int prompt, const Delta& delta, const Generation& from) override;
  std::string Finish() override;
  std::string Fail(const ApiError& error) override;
  int64_t held_bytes() const override;

 private:
  // How an item of text is spelled, which is either a message or reasoning.
  struct TextKind;
  static const TextKind kMessage, kReasoning;

  void Begin();
  void BeginText(const TextKind& kind);
  void AddText(const TextKind& kind, const std::string& text);
  void EndText(std::string_view status);
  std::string TextItem(std::string_view status, std::string_view content) const;
  std::string TextPart() const;
  void AddCall(const ToolCall& call);

  void BeginItem(std::string_view id_prefix);
  void EndItem(const std::string& item);
  // These do nothing unless the answer is a stream. `members` follow the type and the number.
  void Emit(std::string_view type, std::string_view members);
  void EmitItem(std::string_view type, std::string_view item);
  // For an event that names the open item, has `json` under `key`, and then `more` members.
  void EmitOfItem(std::string_view type, std::string_view key, std::string_view json,
                  std::string_view more = "");
  // `outcome` has the members that tell how it ended.
  std::string Response(std::string_view status, std::string_view outcome) const;

  ResponseRequest& request_;
  const std::string model_name_;
  const std::string id_;
  const std::time_t created_at_ = std::time(nullptr);

  std::string events_;  // Not yet returned.
  int64_t sequence_number_ = 0;
  JsonWriter items_;  // Those that are complete.
  int item_count_ = 0;
  std::string item_id_;
  std::string item_place_;               // The members by which an event names the open item.
  const TextKind* open_kind_ = nullptr;  // Null unless an item of text is open.
  std::string open_text_;
  ChatMessage answer_{"assistant", std::string()};  // Filled only for the store.
  Completion completion_;
};

}  // namespace nibble::openai
