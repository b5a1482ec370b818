#include "cli/flags/client_flags.h"

#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "cli/flags/value_flags.h"
#include "server/access/api_keys.h"

namespace caravan {
namespace {

template <typename T>
T GetValueOrThrow(const CLI::Option* option, absl::StatusOr<T> result) {
  ThrowIfError(option->get_name(), result.status());
  return *std::move(result);
}

std::string ReadFirstApiKey(const CLI::Option* option, const std::string& path) {
  return GetValueOrThrow(option, ReadApiKeyFile(path)).front().key;
}

}  // namespace

// No flag accepts the API key itself, because every local user can read a process's arguments.
void AddCredentialFlags(CLI::App& app, ClientCredentials& credentials) {
  const auto add_file_option = [&app](const char* flag, const std::string& help) {
    return app.add_option(flag, help)->check(CLI::ExistingFile);
  };
  CLI::Option* const api_key_option = add_file_option(
      "--api-key-file",
      "Send the first API key in this file [the environment variable CARAVAN_API_KEY]");
  app.add_flag("--tls", credentials.use_tls, "Use TLS, and trust the system's CA certificates");
  CLI::Option* const ca_option =
      add_file_option("--tls-ca", "Use TLS, and trust the CA certificates in this file");
  CLI::Option* const certificate_option =
      add_file_option("--tls-cert", "Use TLS, and present this client certificate");
  CLI::Option* const private_key_option =
      add_file_option("--tls-key", "The private key for --tls-cert")->needs(certificate_option);
  certificate_option->needs(private_key_option);

  app.parse_complete_callback([=, &credentials] {
    if (!api_key_option->empty()) {
      credentials.api_key = ReadFirstApiKey(api_key_option, api_key_option->as<std::string>());
    } else if (const char* const env_value = std::getenv("CARAVAN_API_KEY")) {
      credentials.api_key = std::string(absl::StripAsciiWhitespace(env_value));
      ThrowIfError("CARAVAN_API_KEY", ValidateApiKey(credentials.api_key));
    }
    if (!ca_option->empty()) {
      credentials.ca_certificates_pem =
          GetValueOrThrow(ca_option, ReadCertificates(ca_option->as<std::string>()));
    }
    if (!certificate_option->empty()) {
      credentials.tls_identity = GetValueOrThrow(
          certificate_option, ReadTlsIdentity(certificate_option->as<std::string>(),
                                              private_key_option->as<std::string>()));
    }
    credentials.use_tls |= !ca_option->empty() || !certificate_option->empty();
  });
}

void AddOpenAiApiKeyFlag(CLI::App& app, std::string& api_key) {
  constexpr const char* kFlag = "--openai-api-key-file";
  app.add_option_function<std::string>(
         kFlag,
         [&app, &api_key](const std::string& path) {
           api_key = ReadFirstApiKey(app.get_option(kFlag), path);
         },
         "Send the first API key in this file to each http(s):// address")
      ->check(CLI::ExistingFile);
}

void AddControlConnectionFlags(CLI::App& app, std::string& address,
                               ClientCredentials& credentials) {
  AddConnectionFlags(app, address, credentials, "The server's control port, as HOST:PORT",
                     "127.0.0.1:50052");
}

}  // namespace caravan
