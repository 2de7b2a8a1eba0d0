// Calls that are a name and then one object: Gemma 4's, Harmony's, and recent Mistral models'.
#include <optional>

#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"
#include "server/parse/messages.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

using enum Progress;
using Notation = ValueReader::Notation;

class NamedCallReader final : public CallReader {
 public:
  NamedCallReader(Notation notation, CallWriter& writer)
      : notation_(notation), writer_(writer), dialect_(writer.dialect()) {}

  Progress Step(Scanner& in) override {
    if (!writer_.has_name()) return AtName(in);
    if (!arguments_) return AfterArguments(in);
    const Progress progress = arguments_->Step(in);
    if (progress != kDone || in.starved()) return progress;
    arguments_.reset();
    return kGoesOn;
  }

 private:
  Progress AtName(Scanner& in) {
    if (notation_ == Notation::kGemma && !in.Skip("call:") && !in.Skip("call ")) in.Skip(":");
    const std::string_view name = Trimmed(in.TakeUntilOneOf("{([<"));
    if (in.Skip("[CALL_ID]")) in.TakeUntilOneOf("[{");
    in.Skip("[ARGS]");
    in.SkipSpace();
    if (in.Sees("({")) in.Take();
    const bool has_arguments = in.SeesOneOf("{(");
    const bool is_call = has_arguments || in.Sees(dialect_.close);
    if (in.starved() || !is_call || !writer_.SetName(name, writer_.marked())) return kUnreadable;
    // Without a marker or arguments, only a listed name shows that this is a call.
    if (!writer_.is_listed() && !(writer_.marked() && has_arguments)) return kUnreadable;
    writer_.Announce();
    if (has_arguments)
      arguments_.emplace(notation_, dialect_, &writer_.tool(), writer_.arguments());
    return kGoesOn;
  }

  // Anything else after the last brace may be more arguments. Mistral has no closing marker, so
  // there text may follow, unless it looks like a member.
  Progress AfterArguments(Scanner& in) {
    SkipClosers(in);
    const bool ends =
        dialect_.close.empty() ? !in.SeesOneOf(",\"") : in.AtEnd() || SeesOnlyClosers(in, dialect_);
    if (in.starved() || !ends) return kUnreadable;
    writer_.End();
    return kDone;
  }

  const Notation notation_;
  CallWriter& writer_;
  const ChatDialect& dialect_;
  std::optional<ValueReader> arguments_;
};

class HarmonyCallReader final : public CallReader {
 public:
  explicit HarmonyCallReader(CallWriter& writer) : writer_(writer) {}

  Progress Step(Scanner& in) override {
    if (!has_begun_) return AtBody(in);
    if (!arguments_) return AfterArguments(in);
    const bool is_over = in.AtModelsEnd();
    if (in.starved()) return kGoesOn;
    const Progress progress = is_over ? ReadClosingMarker() : arguments_->Step(in);
    if (progress != kDone || in.starved()) return progress;
    arguments_.reset();
    return kGoesOn;
  }

 private:
  Progress AtBody(const Scanner& in) {
    const bool has_arguments = in.Sees("{");
    const bool is_empty = SeesEndOfMessage(in, writer_.dialect());
    if (in.starved() || !(has_arguments || is_empty)) return kUnreadable;
    has_begun_ = true;
    writer_.Announce();
    if (has_arguments) {
      arguments_.emplace(Notation::kJson, writer_.dialect(), &writer_.tool(), writer_.arguments());
    }
    return kGoesOn;
  }

  // The closing marker is an EOS token, which no parser is given. Only before that marker does a
  // ValueReader supply missing brackets.
  Progress ReadClosingMarker() {
    bool starved = false;
    Scanner marker(writer_.dialect().close, 0, Scanner::Ending::kByModel, starved);
    Progress progress = kGoesOn;
    while (progress == kGoesOn) progress = arguments_->Step(marker);
    return progress;
  }

  // Anything but a marker after the last brace may be more arguments.
  Progress AfterArguments(Scanner& in) {
    SkipClosers(in);
    const bool ends = in.AtEnd() || in.Sees("<|");
    if (in.starved() || !ends) return kUnreadable;
    writer_.End();
    return kDone;
  }

  CallWriter& writer_;
  bool has_begun_ = false;
  std::optional<ValueReader> arguments_;
};

}  // namespace

std::unique_ptr<CallReader> NewMistralReader(CallWriter& writer) {
  return std::make_unique<NamedCallReader>(Notation::kJson, writer);
}

std::unique_ptr<CallReader> NewGemmaReader(CallWriter& writer) {
  return std::make_unique<NamedCallReader>(Notation::kGemma, writer);
}

std::unique_ptr<CallReader> NewHarmonyReader(CallWriter& writer) {
  return std::make_unique<HarmonyCallReader>(writer);
}

}  // namespace nibble
