#include "server/parse/call_writer.h"

#include <utility>

#include "server/parse/json_text.h"

namespace nibble {

void AddPiece(ToolCallPiece piece, std::vector<ToolCallPiece>& pieces) {
  if (!pieces.empty() && pieces.back().index == piece.index) {
    pieces.back().arguments += piece.arguments;
  } else {
    pieces.push_back(std::move(piece));
  }
}

void CallWriter::Open(bool marked) {
  AddNewPiece();
  marked_ = marked;
  call_ = {.arguments = "{"};
  tool_ = nullptr;
  announced_ = false;
  sent_bytes_ = 0;
}

void CallWriter::Flush(AnswerParts& out) {
  AddNewPiece();
  for (ToolCallPiece& piece : unflushed_.call_pieces) AddPiece(std::move(piece), out.call_pieces);
  for (ToolCall& call : unflushed_.tool_calls) out.tool_calls.push_back(std::move(call));
  unflushed_ = {};
}

bool CallWriter::SetName(std::string_view name, bool seen_by_grammar) {
  const auto found = form_.tools.find(name);
  if (found == form_.tools.end()) {
    if (!form_.takes_unlisted || !IsPlausibleToolName(name)) return false;
  } else {
    tool_ = &found->second;
    if (tool_->held && !seen_by_grammar && form_.kind == AnswerForm::Kind::kFree) return false;
  }
  call_.name = name;
  return true;
}

const Tool& CallWriter::tool() const {
  static const Tool kUnlisted;
  return tool_ != nullptr ? *tool_ : kUnlisted;
}

void CallWriter::AddKey(std::string_view key) {
  if (Trimmed(call_.arguments) != "{") call_.arguments += ", ";
  call_.arguments.append(AsJsonString(key)).append(": ");
}

void CallWriter::Announce() {
  if (std::exchange(announced_, true)) return;
  call_.id = form_.new_call_id();
  unflushed_.call_pieces.push_back({announced_calls_++, call_.id, call_.name});
}

void CallWriter::End() {
  Announce();
  call_.arguments += '}';
  unflushed_.tool_calls.push_back(call_);
  ++whole_calls_;
  Open(marked_);
}

void CallWriter::AddNewPiece() {
  if (!announced_ || sent_bytes_ == call_.arguments.size()) return;
  AddPiece({.index = announced_calls_ - 1, .arguments = call_.arguments.substr(sent_bytes_)},
           unflushed_.call_pieces);
  sent_bytes_ = call_.arguments.size();
}

}  // namespace nibble
