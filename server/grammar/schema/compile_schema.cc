// The reader makes a graph of Boolean expressions, the normalizer makes each node a union of
// shapes, and the shapes that have values become the matcher's rules.
#include "server/grammar/schema/compile_schema.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "server/grammar/limits.h"
#include "server/grammar/schema/counting.h"
#include "server/grammar/schema/reader.h"
#include "server/grammar/schema/satisfiability.h"
#include "server/grammar/schema/scalar_rules.h"

namespace nibble::grammar {
namespace {

bool IsParameters(Grammar::Notation notation) {
  return notation == Grammar::Notation::kXmlParameters ||
         notation == Grammar::Notation::kAtemParameters;
}

class RuleBuilder {
 public:
  RuleBuilder(Normalizer& normalizer, const Satisfiability& solved, Grammar::Notation notation)
      : normalizer_(normalizer),
        graph_(normalizer.graph()),
        budget_(graph_.budget()),
        solved_(solved),
        notation_(notation) {}

  absl::StatusOr<std::unique_ptr<const SchemaRules>> Build(NodeId root) {
    RuleOf(root);
    for (size_t i = 0; i < nodes_.size(); ++i) RETURN_IF_ERROR(Fill(nodes_[i], rules_->values[i]));
    if (IsParameters(notation_)) RETURN_IF_ERROR(PrepareXml(root));
    CountUniqueItems(*rules_, budget_);
    RETURN_IF_ERROR(budget_.status());
    for (size_t i = 0; i < nodes_.size(); ++i) {
      for (const ArrayRule& array : rules_->values[i].arrays) {
        RETURN_IF_ERROR(CheckUniqueItems(array, graph_.PlaceOf(nodes_[i])));
      }
    }
    return std::move(rules_);
  }

 private:
  // Returns null for a node without a value. The rule is filled in later.
  const ValueRule* RuleOf(NodeId id) {
    if (!solved_.HasValue(id)) return nullptr;
    ValueRule*& rule = by_node_[graph_.Resolve(id)];
    if (rule) return rule;
    // Equal scalars share a rule, so that the options of a union wait for one value, not one each.
    const absl::StatusOr<const Shapes*> shapes = normalizer_.ShapesOf(id);
    const std::optional<std::string> key = shapes.ok() ? ScalarKey(**shapes) : std::nullopt;
    ValueRule*& shared = key ? by_scalars_[*key] : rule;
    if (!shared) {
      shared = &rules_->values.emplace_back();
      nodes_.push_back(id);
    }
    return rule = shared;
  }

  void Charge(size_t bytes) {
    rules_->bytes += bytes;
    budget_.Spend(bytes / 8);
  }
  void Charge(const TextSet& texts) {
    Charge(sizeof texts);
    if (charged_.insert(texts.dfa).second) rules_->bytes += 128 + texts.dfa->bytes();
  }

  absl::Status Fill(NodeId id, ValueRule& rule) {
    ASSIGN_OR_RETURN(const Shapes* const shapes, normalizer_.ShapesOf(id));
    std::vector<const NumberSet*> numbers;
    std::vector<const StringShape*> strings;
    for (const Shape& shape : *shapes) {
      if (!solved_.HasValue(shape)) continue;
      if (!shape.unenforced.empty()) return Invalid(shape.unenforced, ", which is not supported");
      if (const auto* constant = std::get_if<ConstantShape>(&shape.values)) {
        rule.constants[constant->kind] = true;
      } else if (const auto* set = std::get_if<NumberSet>(&shape.values)) {
        numbers.push_back(set);
      } else if (const auto* texts = std::get_if<StringShape>(&shape.values)) {
        strings.push_back(texts);
      } else if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
        ASSIGN_OR_RETURN(rule.arrays.emplace_back(), ArrayOf(*array, id));
      } else {
        rule.objects.push_back(ObjectOf(std::get<ObjectShape>(shape.values)));
      }
    }
    rule.numbers = NumberRules(numbers, budget_);
    rule.strings = StringRules(strings, notation_, budget_);
    Charge(2 * sizeof rule);
    for (const TextSet& texts : rule.strings) Charge(texts);
    for (const NumberRule& number : rule.numbers) {
      Charge(2 * sizeof number + number.set.non_steps.size() * sizeof(Decimal));
      for (const auto& spelling : number.spellings) Charge(128 + 3 * spelling.first.size());
    }
    return budget_.status();
  }

  absl::StatusOr<ArrayRule> ArrayOf(const ArrayShape& array, NodeId id) {
    ArrayRule rule{.min_items = std::max(array.min_items, array.min_wanted),
                   .max_items = solved_.MostItems(array),
                   .min_wanted = array.min_wanted};
    rule.unique = array.unique && rule.max_items > 1;
    for (int i = 0; i < rule.max_items && i < std::ssize(array.prefix); ++i) {
      rule.prefix.push_back(RuleOf(array.prefix[i]));
    }
    if (rule.max_items > std::ssize(rule.prefix)) rule.rest = RuleOf(array.rest);
    if (array.min_wanted > 0) {
      if (!array.prefix.empty()) {
        return Invalid(graph_.PlaceOf(id), " has contains beside a tuple, which is not supported");
      }
      rule.wanted = RuleOf(graph_.And(array.rest, array.wanted));
    }
    Charge(2 * (sizeof rule + rule.prefix.size() * sizeof(void*)));
    return rule;
  }

  KeyRule KeysOf(TextSet keys, const ValueRule* value = nullptr) {
    KeyRule rule{keys, BareKeys(keys, notation_, budget_), value};
    Charge(rule.quoted);
    Charge(rule.bare);
    return rule;
  }

  // The result's automata are lists, as the matcher needs of listed keys.
  KeyRule KeysOf(std::vector<std::string> names) {
    KeyRule rule = KeysOf(TextSet{Dfa::List(names, budget_)});
    if (notation_ == Grammar::Notation::kJson) return rule;
    std::erase_if(names, [&](const std::string& name) { return !rule.bare.Contains(name); });
    rule.bare = {Dfa::List(names, budget_)};
    return rule;
  }

  ObjectRule ObjectOf(const ObjectShape& object) {
    const ObjectKeys& keys = solved_.KeysOf(object);
    ObjectRule rule{.min_properties = object.min_properties,
                    .max_properties = object.max_properties};
    std::vector<std::string> names, allowed, required;
    for (const auto& [key, property] : keys.listed) {
      names.push_back(key);
      rule.properties.push_back({RuleOf(property.value), property.required});
      if (rule.properties.back().value) allowed.push_back(key);
      if (property.required) required.push_back(key);
      Charge(96 + key.size());
    }
    rule.names = std::make_shared<std::vector<std::string>>(std::move(names));
    rule.required_count = required.size();
    rule.listed = KeysOf(std::move(allowed));
    if (rule.max_properties != kUnlimited) rule.required = KeysOf(std::move(required));
    for (const auto& [set, value] : keys.others) {
      if (solved_.HasValue(value)) rule.others.push_back(KeysOf(set, RuleOf(value)));
    }
    Charge(2 * sizeof rule);
    return rule;
  }

  absl::Status PrepareXml(NodeId root) {
    absl::flat_hash_set<const ValueRule*> parameters;
    std::set<std::string> listed;
    for (const ObjectRule& object : rules_->values[0].objects) {
      for (size_t i = 0; i < object.properties.size(); ++i) {
        const std::string& key = (*object.names)[i];
        parameters.insert(object.properties[i].value);
        const bool can_write = object.listed.bare.Contains(key);
        if (can_write) listed.insert(key);
        if (can_write || !object.properties[i].required) continue;
        return Invalid(graph_.PlaceOf(root), " requires the key \"", Printable(key),
                       "\", which this model's syntax for calls cannot write");
      }
      for (const KeyRule& keys : object.others) parameters.insert(keys.value);
    }
    const absl::StatusOr<DfaPtr> raw_texts = notation_ == Grammar::Notation::kAtemParameters
                                                 ? AtemTexts(budget_)
                                                 : XmlTexts(listed, budget_);
    RETURN_IF_ERROR(budget_.status());
    if (!raw_texts.ok()) {
      return Invalid(graph_.PlaceOf(root), " has more than ", kMaxPatternBytes, " bytes of keys");
    }
    for (ValueRule& rule : rules_->values) {
      if (!parameters.contains(&rule)) continue;
      rule.xml_strings = XmlStrings(rule, *raw_texts, budget_);
      for (const TextSet& texts : rule.xml_strings) Charge(texts);
    }
    return absl::OkStatus();
  }

  // Every position up to `minItems` must have a value left, whatever the earlier ones took.
  static absl::Status CheckUniqueItems(const ArrayRule& array, const std::string& place) {
    if (!array.unique) return absl::OkStatus();
    const int positions = std::min<int>(array.min_items, array.prefix.size() + 1);
    for (int i = 0; i < positions; ++i) {
      const int64_t count = array.ItemAt(i).count;
      if (count == kMany || count >= (i < array.prefix.size() ? i + 1 : array.min_items)) continue;
      return Invalid(place, " has uniqueItems with too few distinct values for its minItems");
    }
    if (!array.wanted || array.wanted->count >= array.min_wanted) return absl::OkStatus();
    return Invalid(place, " has uniqueItems with too few distinct values for its minContains");
  }

  Normalizer& normalizer_;
  SchemaGraph& graph_;
  Budget& budget_;
  const Satisfiability& solved_;
  const Grammar::Notation notation_;
  std::unique_ptr<SchemaRules> rules_ = std::make_unique<SchemaRules>();
  std::vector<NodeId> nodes_;  // It has the node of each of the rules' values.
  absl::flat_hash_map<NodeId, ValueRule*> by_node_;
  absl::flat_hash_map<std::string, ValueRule*> by_scalars_;
  absl::flat_hash_set<DfaPtr> charged_;
};

// Narrows a schema to objects. One that is empty, or lists no properties, takes no arguments.
absl::StatusOr<NodeId> AsArguments(const Source& schema, NodeId id, Normalizer& normalizer) {
  const Json* properties = schema.json.Find("properties");
  const bool is_empty = schema.json.kind == Json::kObject && schema.json.members.empty();
  const ObjectShape object{.lists_properties = is_empty || properties};
  SchemaGraph& graph = normalizer.graph();
  const NodeId objects = graph.Add({SchemaGraph::Node::kShapes, {}, {{object}}, schema.path});
  const NodeId both = graph.Add({SchemaGraph::Node::kAll, {objects, id}, {}, schema.path});
  ASSIGN_OR_RETURN(const Shapes* const shapes, normalizer.ShapesOf(both));
  if (shapes->empty()) return schema.Error("must describe an object that can be written");
  return both;
}

}  // namespace

absl::StatusOr<std::unique_ptr<const SchemaRules>> CompileSchema(const Grammar::Value& value,
                                                                 Budget& budget) {
  const std::string name = value.label + '#';
  if (value.schema.size() > kMaxSchemaBytes) {
    return Invalid(name, " has ", value.schema.size(), " bytes, and the limit is ",
                   kMaxSchemaBytes);
  }
  const bool is_arguments = value.is_arguments || IsParameters(value.notation);
  const absl::StatusOr<JsonPtr> json =
      ParseJson(is_arguments && value.schema.empty() ? "{}" : value.schema, budget);
  RETURN_IF_ERROR(budget.status());
  if (!json.ok()) return Invalid(name, " ", json.status().message());

  const Source source{**json, name};
  SchemaGraph graph(budget);
  graph[kNothing].place = name;
  Normalizer normalizer(graph);
  ASSIGN_OR_RETURN(NodeId root, ReadSchema(source, graph));
  if (is_arguments) {
    ASSIGN_OR_RETURN(root, AsArguments(source, root, normalizer));
  }
  Satisfiability solved(normalizer);
  RETURN_IF_ERROR(solved.Solve(root));
  return RuleBuilder(normalizer, solved, value.notation).Build(root);
}

}  // namespace nibble::grammar
