#include "server/page/page.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

namespace nibble {
namespace {

struct File {
  std::string_view name, text;
};

constexpr std::array kFiles = {
#include "page_files.inc"
};

// The scripts never parse a model's text as HTML. This has the browser enforce that, and also keeps
// the page from loading or sending anything elsewhere, and other sites from framing it.
constexpr char kContentSecurityPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

const char* ContentType(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  return name.ends_with(".css") ? "text/css; charset=utf-8" : "text/html; charset=utf-8";
}

HttpResponse Serve(std::string_view name) {
  const auto* file = std::ranges::find(kFiles, name, &File::name);
  if (file == kFiles.end()) return {404, "the page has no such file\n"};
  return {.body = std::string(file->text),
          .content_type = ContentType(name),
          .headers = {{"Cache-Control", "no-cache"},
                      {"Content-Security-Policy", kContentSecurityPolicy},
                      {"Referrer-Policy", "same-origin"},
                      {"X-Content-Type-Options", "nosniff"}}};
}

}  // namespace

void AddPageRoutes(HttpRoutes& routes) {
  routes["/"] = [](std::string_view) { return Serve("index.html"); };
  routes["/page/"] = Serve;
}

}  // namespace nibble
