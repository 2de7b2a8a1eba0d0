#include "server/grammar/schema/reader.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "server/grammar/schema/references.h"
#include "server/grammar/schema/type_keywords.h"

namespace nibble::grammar {
namespace {

using Node = SchemaGraph::Node;

// A schema under `not` or `if` only tests a value. It does not count as listing an object's
// properties, which would close the object.
enum class Role { kDescribes, kTests };

bool IsDraft(const Json& root, const char* draft) {
  const Json* dialect = root.Find("$schema");
  return dialect && dialect->text.find(draft) != std::string::npos;
}

class Reader {
 public:
  Reader(const Source& root, SchemaGraph& graph)
      : graph_(graph),
        is_draft3_(IsDraft(root.json, "draft-03")),
        references_(root, graph.budget()),
        type_keywords_(graph, is_draft3_ || IsDraft(root.json, "draft-04")) {}

  // Subschemas wait in a queue, so that a long chain of references takes no stack.
  absl::StatusOr<NodeId> Read(const Source& root) {
    const NodeId id = NodeOf(root, Role::kDescribes);
    for (; !unread_.empty() && graph_.budget().Spend(80); unread_.pop_front()) {
      const auto& [schema, role, node] = unread_.front();
      ASSIGN_OR_RETURN(graph_[node].operands, Conjuncts(schema, role));
      graph_[node].kind = Node::kAll;
    }
    RETURN_IF_ERROR(graph_.budget().status());
    return id;
  }

 private:
  struct Unread {
    Source schema;
    Role role;
    NodeId node;
  };

  NodeId NodeOf(const Source& schema, Role role) {
    if (schema.json.kind == Json::kTrue) return kAnything;
    if (schema.json.kind == Json::kFalse || !graph_.budget().ok()) return kNothing;
    const auto [entry, is_new] = nodes_.try_emplace({&schema.json, role});
    if (is_new) {
      entry->second = graph_.Add({.place = schema.path});
      unread_.push_back({schema, role, entry->second});
    }
    return entry->second;
  }

  NodeId Add(Node::Kind kind, std::vector<NodeId> operands, const Source& place) {
    return graph_.Add({kind, std::move(operands), {}, place.path});
  }
  NodeId Add(Shapes shapes, const Source& place) {
    return graph_.Add({Node::kShapes, {}, std::move(shapes), place.path});
  }
  NodeId Negation(const Source& schema, const Source& keyword) {
    return Add(Node::kNot, {NodeOf(schema, Role::kTests)}, keyword);
  }

  absl::Status RefuseUnsupported(const Source& schema) const {
    const auto refuse = [&](const char* key, const char* where = "") {
      return schema.Error("has the keyword ", key, where, ", which is not supported");
    };
    for (const char* key : {"$dynamicRef", "$recursiveRef"}) {
      if (schema.Has(key)) return refuse(key);
    }
    for (const char* key : {"extends", "disallow", "divisibleBy"}) {
      if (is_draft3_ && schema.Has(key)) return refuse(key);
    }
    // With no other schema for the same value, these two mean what the "additional" keywords do.
    for (const char* key : {"unevaluatedItems", "unevaluatedProperties"}) {
      if (!schema.Has(key) || schema.json.Find(key)->kind == Json::kTrue) continue;
      for (const char* other :
           {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}) {
        if (schema.Has(other)) return refuse(key, absl::StrCat(" beside ", other).c_str());
      }
    }
    return absl::OkStatus();
  }

  // Returns the nodes that a value must satisfy all of.
  absl::StatusOr<std::vector<NodeId>> Conjuncts(const Source& schema, Role role) {
    if (schema.json.kind != Json::kObject) {
      return schema.Error("must be a schema: an object or a boolean");
    }
    RETURN_IF_ERROR(RefuseUnsupported(schema));
    std::vector<NodeId> all;
    RETURN_IF_ERROR(AddOwnShapes(schema, role, all));
    if (schema.Has("$ref")) {
      ASSIGN_OR_RETURN(const Source target, references_.Target(schema));
      all.push_back(NodeOf(target, role));
    }
    RETURN_IF_ERROR(AddCombinations(schema, role, all));
    RETURN_IF_ERROR(AddDependencies(schema, role, all));
    const Json* nullable = schema.json.Find("nullable");
    if (!nullable || nullable->kind != Json::kTrue) return all;
    const NodeId null = Add({{ConstantShape{Json::kNull}}}, schema);
    return std::vector{Add(Node::kAny, {Add(Node::kAll, std::move(all), schema), null}, schema)};
  }

  absl::Status AddOwnShapes(const Source& schema, Role role, std::vector<NodeId>& all) {
    if (TypeKeywords::AppearIn(schema.json)) {
      const auto subschema = [&](const Source& part) { return NodeOf(part, role); };
      ASSIGN_OR_RETURN(Shapes shapes, type_keywords_.Read(schema, subschema));
      for (Shape& shape : shapes) {
        auto* object = std::get_if<ObjectShape>(&shape.values);
        if (object && role == Role::kTests)
          object->lists_properties = object->speaks_of_others = false;
      }
      all.push_back(Add(std::move(shapes), schema));
    }
    if (const Json* values = schema.json.Find("enum")) {
      if (values->kind != Json::kArray) return schema["enum"].Error("must be an array");
      all.push_back(Add(type_keywords_.Exactly(values->items, schema.path), schema));
    }
    if (schema.Has("const")) {
      const JsonPtr& value = schema.json.members.at("const");
      all.push_back(Add(type_keywords_.Exactly({&value, 1}, schema.path), schema));
    }
    return absl::OkStatus();
  }

  absl::Status AddCombinations(const Source& schema, Role role, std::vector<NodeId>& all) {
    constexpr std::pair<const char*, Node::Kind> kLists[] = {
        {"allOf", Node::kAll}, {"anyOf", Node::kAny}, {"oneOf", Node::kOne}};
    for (const auto& [key, kind] : kLists) {
      if (!schema.Has(key)) continue;
      const Source list = schema[key];
      const size_t size = list.json.items.size();
      if (size == 0) return list.Error("must be an array that is not empty");
      std::vector<NodeId> operands;
      for (size_t i = 0; i < size; ++i) operands.push_back(NodeOf(list.At(i), role));
      for (size_t i = 0; i < size && kind == Node::kOne; ++i) {
        operands.push_back(Negation(list.At(i), list));
      }
      if (kind == Node::kAll) {
        all.insert(all.end(), operands.begin(), operands.end());
      } else {
        all.push_back(Add(kind, std::move(operands), list));
      }
    }
    // OpenAPI and Pydantic name the tag of a union this way, and cannot read a value without it.
    const Json* discriminator = schema.Has("oneOf") ? schema.json.Find("discriminator") : nullptr;
    if (const Json* tag = discriminator ? discriminator->Find("propertyName") : nullptr) {
      Shapes tagged = EveryShape();
      std::get<ObjectShape>(tagged.back().values).properties[tag->text].required = true;
      all.push_back(Add(std::move(tagged), schema));
    }
    if (schema.Has("not")) all.push_back(Negation(schema["not"], schema["not"]));
    if (schema.Has("if") && (schema.Has("then") || schema.Has("else"))) {
      const Source test = schema["if"];
      const auto branch = [&](NodeId condition, const char* key) {
        if (!schema.Has(key)) return condition;
        return Add(Node::kAll, {condition, NodeOf(schema[key], role)}, test);
      };
      const NodeId then = branch(NodeOf(test, Role::kTests), "then");
      all.push_back(Add(Node::kAny, {then, branch(Negation(test, test), "else")}, test));
    }
    return absl::OkStatus();
  }

  // A dependency holds if the value lacks its key, or has both the key and what depends on it.
  absl::Status AddDependencies(const Source& schema, Role role, std::vector<NodeId>& all) {
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
      if (!schema.Has(keyword)) continue;
      const Source listed = schema[keyword];
      if (listed.json.kind != Json::kObject) return listed.Error("must be an object");
      for (const auto& [key, needs] : listed.json.members) {
        if (!graph_.budget().ok()) break;
        Shapes lacking = EveryShape();
        std::get<ObjectShape>(lacking.back().values).properties[key].value = kNothing;
        ObjectShape having;
        having.properties[key].required = true;
        for (const JsonPtr& name : needs->items) {
          if (name->kind != Json::kString) return listed[key].Error("must hold only strings");
          having.properties[name->text].required = true;
        }
        std::vector<NodeId> met = {Add({{std::move(having)}}, listed)};
        if (needs->kind != Json::kArray) met.push_back(NodeOf(listed[key], role));
        all.push_back(Add(Node::kAny,
                          {Add(std::move(lacking), listed), Add(Node::kAll, met, listed)}, listed));
      }
    }
    return absl::OkStatus();
  }

  SchemaGraph& graph_;
  const bool is_draft3_;
  const References references_;
  TypeKeywords type_keywords_;
  absl::flat_hash_map<std::pair<const Json*, Role>, NodeId> nodes_;
  std::deque<Unread> unread_;
};

}  // namespace

absl::StatusOr<NodeId> ReadSchema(const Source& root, SchemaGraph& graph) {
  return Reader(root, graph).Read(root);
}

}  // namespace nibble::grammar
