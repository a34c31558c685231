#include "emulator/ptx.h"

#include <cstring>
#include <set>

namespace gpusim {
namespace {

using Words = std::vector<std::string>;

Words split(const std::string& text, const char* separators) {
  Words words;
  size_t end = 0, start;
  while ((start = text.find_first_not_of(separators, end)) != text.npos) {
    end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
  }
  return words;
}

// One line, without comments or the directives that end at a line break.
std::string strip(const std::string& source) {
  std::string code;
  for (const std::string& line : split(source, "\n")) {
    Words words = split(line.substr(0, line.find("//")), " \t");
    if (words.empty() || words[0] == ".loc" || words[0] == ".file") continue;
    if (words[0] == ".section") break;
    for (const std::string& word : words) code += word + ' ';
  }
  return code;
}

// Adds a declaration such as `.param .align 64 .b8 name[128]`.
Variable declare(Layout& layout, const std::string& declaration) {
  Words words = split(declaration, " []");
  size_t alignment = 1, bytes = 0, index = 0;
  for (; words.at(index)[0] == '.'; ++index) {
    if (words[index] == ".align")
      alignment = std::stoul(words.at(++index));
    else if (auto type = parse_type(words[index].substr(1)))
      bytes = type->bytes();
  }
  alignment = std::max(alignment, bytes);
  if (index + 1 < words.size()) bytes *= std::stoul(words[index + 1]);
  size_t offset = (layout.bytes + alignment - 1) / alignment * alignment;
  layout.bytes = offset + bytes;
  return layout.variables.emplace_back(words[index], offset, bytes);
}

void parse_globals(Ptx& ptx, const std::string& preamble) {
  for (const std::string& declaration : split(preamble, ";")) {
    size_t start = declaration.find(".global ");
    if (start == declaration.npos) continue;
    Words sides = split(declaration.substr(start), "=");
    Variable variable = declare(ptx.globals, sides[0]);
    ptx.initial_globals.resize(ptx.globals.bytes);
    if (sides.size() == 1) continue;
    if (sides[0].find(".b8 ") == sides[0].npos) fail("unknown initializer: ", declaration);
    for (const std::string& byte : split(sides[1], "{}, "))
      ptx.initial_globals.at(variable.offset++) = std::stoi(byte);
  }
}

void parse_signature(Ptx& ptx, const std::string& signature) {
  size_t open = signature.find('('), close = signature.find(')');
  ptx.name = split(signature.substr(0, open), " ").back();
  for (const std::string& parameter : split(signature.substr(open, close - open), "(,"))
    if (parameter != " ") declare(ptx.parameters, parameter);
  Words directives = split(signature.substr(close), " ,");
  auto threads = std::ranges::find(directives, ".reqntid");
  if (threads != directives.end()) ptx.threads = std::stoi(threads[1]);
}

std::vector<Words> parse_operands(const std::string& text) {
  std::vector<Words> operands;
  int depth = 0;
  std::string operand;
  for (char letter : text + ',') {
    depth += bool(std::strchr("[{(", letter)) - bool(std::strchr("]})", letter));
    operand += letter;
    if (letter != ',' || depth) continue;
    if (Words items = split(operand, "[]{}()|+, "); !items.empty()) operands.push_back(items);
    operand.clear();
  }
  return operands;
}

class BodyParser {
 public:
  explicit BodyParser(Ptx& ptx) : ptx_(ptx) {}

  void parse(const std::string& body) {
    for (size_t at = 0; (at = body.find_first_not_of(" ;", at)) != body.npos;) {
      size_t word_end = body.find_first_of(" :;", at);
      if (body[at] == '{' || body[at] == '}') {
        body[at++] == '{' ? open_scope() : close_scope();
      } else if (body[word_end] == ':' && body[word_end + 1] != ':') {
        add_label(body.substr(at, word_end - at));
        at = word_end + 1;
      } else {
        size_t end = body.find(';', at);
        std::string text = body.substr(at, end - at);
        text[0] == '.' ? add_directive(text) : add_statement(text);
        at = end;
      }
    }
    number_basic_blocks();
  }

 private:
  // Inline assembly declares the same names many times, each time in braces.
  struct Scope {
    std::string suffix;
    size_t first_statement;
    std::set<std::string> names;
  };

  void open_scope() {
    scopes_.push_back(
        {scopes_.empty() ? "" : text_of('#', ++scope_count_), ptx_.statements.size()});
  }

  void close_scope() {
    const Scope& scope = scopes_.back();
    auto qualify = [&](std::string& name) {
      if (scope.names.contains(name.substr(name.starts_with('!')))) name += scope.suffix;
    };
    for (size_t index = scope.first_statement; index < ptx_.statements.size(); ++index) {
      qualify(ptx_.statements[index].guard);
      for (Words& operand : ptx_.statements[index].operands)
        std::ranges::for_each(operand, qualify);
    }
    scopes_.pop_back();
  }

  void add_label(const std::string& name) {
    scopes_.back().names.insert(name);
    last_label_ = name + scopes_.back().suffix;
    ptx_.labels[last_label_] = ptx_.statements.size();
  }

  void add_directive(const std::string& text) {
    Words words = split(text, " ,");
    if (text.starts_with(".reg") || words[0] == ".param") {
      for (const std::string& word : words) add_names(word);
    } else if (words[0] == ".local") {
      declare(ptx_.locals, text);
    } else if (words[0] == ".branchtargets") {
      ptx_.branch_tables[last_label_] = Words(words.begin() + 1, words.end());
    } else if (words[0] != ".pragma") {
      fail("unknown directive `", text, "`");
    }
  }

  // `a<3>` declares a0, a1 and a2.
  void add_names(const std::string& word) {
    if (scopes_.size() == 1 || word[0] == '.') return;
    Words parts = split(word, "<>");
    if (parts.size() == 1)
      scopes_.back().names.insert(word);
    else
      for (int n = std::stoi(parts[1]); n--;) scopes_.back().names.insert(text_of(parts[0], n));
  }

  void add_statement(const std::string& text) {
    Statement statement{.text = text};
    size_t start = 0;
    if (text[0] == '@') {
      start = text.find(' ') + 1;
      statement.guard = text.substr(1, start - 2);
    }
    size_t end = std::min(text.find_first_of(" {[", start), text.size());
    Words opcode = split(text.substr(start, end - start), ".");
    statement.name = opcode.at(0);
    statement.modifiers.assign(opcode.begin() + 1, opcode.end());
    statement.operands = parse_operands(text.substr(end));
    ptx_.statements.push_back(std::move(statement));
  }

  void number_basic_blocks() {
    std::set<int> starts;
    for (const Statement& statement : ptx_.statements)
      if (statement.name == "bra") starts.insert(ptx_.labels.at(statement.operands.at(0)[0]));
    for (const auto& [_, targets] : ptx_.branch_tables)
      for (const std::string& target : targets) starts.insert(ptx_.labels.at(target));
    int block = 0, index = 0;
    for (Statement& statement : ptx_.statements)
      statement.basic_block = block += starts.contains(index++);
  }

  Ptx& ptx_;
  std::vector<Scope> scopes_;
  int scope_count_ = 0;
  std::string last_label_;
};

}  // namespace

std::optional<Type> parse_type(std::string name) {
  static const std::map<std::string, Type> TYPES = [] {
    std::map<std::string, Type> types{{"pred", PREDICATE},
                                      {"f16", {Kind::Float, 16}},
                                      {"bf16", {Kind::BFloat, 16}},
                                      {"tf32", {Kind::TF32, 32}},
                                      {"e4m3", {Kind::E4M3, 8}},
                                      {"e5m2", {Kind::E5M2, 8}},
                                      {"e2m1", {Kind::E2M1, 4}},
                                      {"f32", F32},
                                      {"f64", F64}};
    for (int bits : {4, 8, 16, 32, 64}) {
      types[text_of('b', bits)] = {Kind::Untyped, bits};
      types[text_of('u', bits)] = {Kind::Unsigned, bits};
      types[text_of('s', bits)] = {Kind::Signed, bits};
    }
    for (std::string element : {"f32", "f16", "bf16", "e4m3", "e5m2", "s16", "u16"})
      types[element + "x2"] = {types[element].kind, types[element].bits, 2};
    return types;
  }();
  auto found = TYPES.find(name);
  return found == TYPES.end() ? std::nullopt : std::optional(found->second);
}

Ptx parse_ptx(const std::string& source) {
  std::string code = strip(source);
  size_t entry = code.find(".entry ");
  if (entry == code.npos) fail("the PTX has no kernel");
  size_t body = code.find('{', entry);
  Ptx ptx;
  parse_globals(ptx, code.substr(0, entry));
  parse_signature(ptx, code.substr(entry, body - entry));
  BodyParser(ptx).parse(code.substr(body));
  return ptx;
}

}  // namespace gpusim
