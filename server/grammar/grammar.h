// The form of a whole answer, as a tree of plain values. ConstraintCompiler turns it into masks.
#pragma once

#include <limits>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "server/grammar/output_format.h"

namespace nibble {

// A set of texts. An answer's text is its tokens' pieces joined, with special tokens spelled out.
// An EOS token is allowed exactly where the text so far is in the set, and is no part of the text.
//
// A grammar may be ambiguous, and a token may span several of its parts. Only Literal and FreeText
// take special tokens, and all other parts are valid UTF-8.
//
//   using G = Grammar;
//   G thought = G::Sequence{{G::Literal{"<think>"}, G::FreeText{{"</think>"}},
//                            G::Literal{"</think>"}, G::Regex{"\\n{0,2}"}}};
//   G answer = G::Sequence{{G::Optional(thought), G::Of(format)}};
struct Grammar {
  // Exactly this text, which may be empty. It may hold markers, each of which the model may write
  // as its special or added token, or spell with plain ones.
  struct Literal {
    std::string text;
  };

  // Any tokens, or none, whose text contains none of `without`. To read up to a marker, list it
  // here and put it next as a Literal. A marker that is listed and does not follow is forbidden.
  struct FreeText {
    std::vector<std::string> without;
  };

  // Exactly one of these texts, none of which may be empty.
  struct Choices {
    std::vector<std::string> texts;
  };

  // A text that an ECMA-262 regular expression matches as a whole, and that is not one of `except`.
  struct Regex {
    std::string pattern;
    std::vector<std::string> except = {};
  };

  enum class Notation {
    // JSON, on one line or indented, with no white space around it.
    kJson,
    // An object as Qwen3.5 writes a call's arguments: "<parameter=KEY>\nVALUE\n</parameter>\n" for
    // each member, and nothing for an empty object. Each of those line breaks is optional, and the
    // last may be any short white space. A string is raw text up to "</parameter>". If it began on
    // its own line, that tag in the middle of a line ends it only before "<parameter=" or
    // "</function>". Any other value is JSON, or True, False or None. Where a key allows both a
    // string and another type, a text that is JSON of that type counts as that type, unless an enum
    // lists it as a string. A string may lack its closing tag: it also ends at "\n<parameter=KEY>"
    // for a listed key, and at "\n</function>\n</tool_call>".
    kXmlParameters,
    // As Muse Glimmer writes them: <atem:parameter name="KEY">VALUE</atem:parameter> for each
    // member, and then any short white space. A string is all the raw text up to the first closing
    // tag, line breaks included. Other values and their types are as in kXmlParameters.
    kAtemParameters,
    // As Gemma 4 writes values: JSON, except that a string is raw text between two <|"|>, a key may
    // be bare, and null may be None. An object includes its braces.
    kGemma,
  };

  // A value that is valid under a JSON Schema.
  struct Value {
    std::string schema;  // JSON text, in which "#" is its own root.
    Notation notation = Notation::kJson;
    // Whether the value is a call's arguments. It is then an object, and an empty schema or "{}"
    // allows only the empty object.
    bool is_arguments = false;
    // Whether a schema that would be refused gives way to one that allows any object.
    bool lenient = false;
    // What errors call the schema, such as "tools[3].parameters". It may be empty.
    std::string label = {};
  };

  struct Sequence {
    std::vector<Grammar> parts;
  };

  // At least one option.
  struct AnyOf {
    std::vector<Grammar> options;
  };

  // The sequence of `parts`, from `least` to `most` times.
  struct Repeat {
    std::vector<Grammar> parts;
    int least = 0;
    int most = std::numeric_limits<int>::max();
  };

  using Part = std::variant<Literal, FreeText, Choices, Regex, Value, Sequence, AnyOf, Repeat>;

  // NOLINTBEGIN(google-explicit-constructor): a tree is written as its nested parts.
  Grammar(Literal literal) : part(std::move(literal)) {}
  Grammar(FreeText text) : part(std::move(text)) {}
  Grammar(Choices choices) : part(std::move(choices)) {}
  Grammar(Regex regex) : part(std::move(regex)) {}
  Grammar(Value value) : part(std::move(value)) {}
  Grammar(Sequence sequence) : part(std::move(sequence)) {}
  Grammar(AnyOf any) : part(std::move(any)) {}
  Grammar(Repeat repeat) : part(std::move(repeat)) {}
  // NOLINTEND(google-explicit-constructor)

  static Grammar Optional(Grammar grammar) { return Repeat{{std::move(grammar)}, 0, 1}; }
  // A caller's format, with nothing around it.
  static Grammar Of(const OutputFormat& format);

  Part part;
};

}  // namespace nibble
