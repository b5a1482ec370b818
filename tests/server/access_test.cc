// Addresses, credential files and authentication.

#include <sys/stat.h>

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/sha256.h"
#include "server/access/address.h"
#include "server/access/api_keys.h"
#include "server/access/authentication.h"
#include "server/access/security.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;

TEST(AddressTest, ParsesHostNamesAndIpLiterals) {
  EXPECT_THAT(ParseHostPort("localhost:0").value(), FieldsAre("localhost", 0));
  EXPECT_THAT(ParseHostPort("127.0.0.1:65535").value(), FieldsAre("127.0.0.1", 65535));
  EXPECT_THAT(ParseHostPort("[::1]:80").value(), FieldsAre("::1", 80));
}

TEST(AddressTest, RejectsMalformedAddresses) {
  for (const char* address : {"", "9464", ":9464", "localhost", "localhost:", "localhost:http",
                              "localhost:-1", "localhost:65536", "9464,127.0.0.1:9465"}) {
    EXPECT_ERROR(ParseHostPort(address), kInvalidArgument, "not a host:port") << address;
  }
  EXPECT_ERROR(ResolveListenAddress("9464"), kUnavailable, "cannot listen on 9464: ");
}

TEST(AddressTest, DetectsLoopbackAddresses) {
  for (const char* address : {"127.0.0.1:0", "127.8.9.10:0", "[::1]:0"}) {
    EXPECT_TRUE(ResolveListenAddress(address).value().IsLoopback()) << address;
  }
  for (const char* address : {"0.0.0.0:0", "[::]:0"}) {
    EXPECT_FALSE(ResolveListenAddress(address).value().IsLoopback()) << address;
  }
}

TEST(AddressTest, ResolvesUnixSocketPathsUpToTheKernelLimit) {
  const std::string path(107, 'a');
  const SocketAddress address = ResolveListenAddress("unix:" + path).value();
  EXPECT_EQ(address.GetUnixPath(), path);
  EXPECT_TRUE(address.IsLoopback());
  EXPECT_EQ(ResolveListenAddress("127.0.0.1:0").value().GetUnixPath(), "");
  for (const std::string& invalid_path : {std::string(), path + "a", std::string("\0a", 2)}) {
    EXPECT_ERROR(ResolveListenAddress("unix:" + invalid_path), kUnavailable, "1 to 107 bytes");
  }
}

TEST(AddressTest, ReplacePortPreservesTheHost) {
  EXPECT_EQ(ReplacePort("[::1]:0", 4321), "[::1]:4321");
}

TEST(ApiKeysTest, AllowsTenantNamesCommentsBlankLinesCrlfAndAByteOrderMark) {
  EXPECT_THAT(
      ParseApiKeys("\xEF\xBB\xBFone\r\n\r\n# a comment\r\n  alice \t two \r\nalice three", "keys")
          .value(),
      ElementsAre(FieldsAre("", "one", 1), FieldsAre("alice", "two", 4),
                  FieldsAre("alice", "three", 5)));
}

TEST(ApiKeysTest, ErrorNamesTheLineAndNotItsContents) {
  const std::pair<std::string, std::string> kCases[] = {
      {"\"SECRET\"", "a key must be printable ASCII"},
      {"SECRET,other", "a key must be printable ASCII"},
      {"alice\xC2\xA0SECRET", "a key must be printable ASCII"},
      {"SECRET, other", "a tenant name must be printable ASCII"},
      {"alice SECRET other", "expected KEY or TENANT KEY"},
      {"SECRET #comment", "expected KEY or TENANT KEY"},
      {"SECRET" + std::string(58, '0') + " alice", "a tenant name has at most 63 characters"},
      {"key:0123 SECRET", "tenant names that start with \"key:\" are reserved"},
      {"cert:a:0123 SECRET", "tenant names that start with \"cert:\" are reserved"},
      {"Bearer SECRET", "\"Bearer\" is part of the HTTP header"},
      {"TENANT KEY", "this is a heading"},
      {"API keys", "this is a heading"}};
  for (const auto& [line, expected_message] : kCases) {
    const absl::Status status = ParseApiKeys("one\n\n" + line, "keys").status();
    EXPECT_ERROR(status, kInvalidArgument, "keys, line 3: " + expected_message);
    EXPECT_THAT(status.ToString(), Not(HasSubstr("SECRET")));
  }
}

TEST(ApiKeysTest, RejectsAFileWithoutKeysOrInUtf16) {
  EXPECT_ERROR(ParseApiKeys("# comment\n", "keys"), kInvalidArgument, "keys has no keys");
  EXPECT_ERROR(ParseApiKeys(std::string("k\0", 2), "keys"), kInvalidArgument,
               "keys is not encoded as UTF-8");
}

TEST(ApiKeysTest, KeyMayRepeatOnlyWithTheSameTenant) {
  EXPECT_OK(ParseApiKeys("one\none\nalice two\nalice two\n", "keys"));
  for (const char* contents : {"alice one\nbob one\n", "one\nalice one\n"}) {
    EXPECT_ERROR(ParseApiKeys(contents, "keys"), kInvalidArgument,
                 "lines 1 and 2 assign one key to two tenants");
  }
}

TEST(ApiKeysTest, RejectsATenantNameThatIsAKey) {
  EXPECT_ERROR(ParseApiKeys("one two\none\n", "keys"), kInvalidArgument,
               "the tenant name on line 1 is the key on line 2");
}

class CredentialFilesTest : public testing::Test {
 protected:
  std::string CreateFile(const std::string& name, const std::string& contents) {
    EXPECT_OK(WriteFile(directory_.path() / name, contents));
    return directory_.path() / name;
  }

 private:
  const TempDirectory directory_;
};

TEST_F(CredentialFilesTest, ClientCredentialsCloseAControlPortWithoutCredentials) {
  const auto allows_control_port = [](const SecurityOptions& options) {
    return LoadSecurityConfig(options, {}).value().AllowsControlPort();
  };
  const std::string client_path = CreateFile("client", "one\n");
  const std::string control_path = CreateFile("control", "two\n");
  EXPECT_TRUE(allows_control_port({}));
  EXPECT_TRUE(allows_control_port({.control_keys_file = control_path}));
  EXPECT_FALSE(allows_control_port({.api_keys_file = client_path}));
  EXPECT_TRUE(allows_control_port({.api_keys_file = client_path, .trusted_network = true}));
  EXPECT_TRUE(
      allows_control_port({.api_keys_file = client_path, .control_keys_file = control_path}));
}

TEST_F(CredentialFilesTest, RejectsATenantNameThatIsAKeyOfTheOtherPort) {
  EXPECT_ERROR(LoadSecurityConfig({.api_keys_file = CreateFile("client", "one\n"),
                                   .control_keys_file = CreateFile("control", "one two\n")},
                                  {}),
               kInvalidArgument, "is a key in the other");
}

TEST_F(CredentialFilesTest, ReloadRejectsAPipeWithoutOpeningIt) {
  const std::string path = CreateFile("keys", "") + ".fifo";
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_ERROR(ReloadSecurityConfig({.api_keys_file = path}), kInvalidArgument, "is a pipe");
}

TEST_F(CredentialFilesTest, RejectsAKeyThatBothPortsAccept) {
  EXPECT_ERROR(LoadSecurityConfig({.api_keys_file = CreateFile("client", "one\ntwo\n"),
                                   .control_keys_file = CreateFile("control", "two\n")},
                                  {}),
               kInvalidArgument, "both `api_keys_file` and `control_keys_file`");
}

TEST_F(CredentialFilesTest, RejectsACaFileWithoutACertificate) {
  EXPECT_ERROR(LoadSecurityConfig({.client_ca_file = CreateFile("ca.pem", "text")}, {}),
               kInvalidArgument, "ca.pem has no PEM certificate");
}

// LoadSecurityConfig only resolves these addresses. It opens no socket.
TEST_F(CredentialFilesTest, NonLoopbackPortRequiresItsOwnCredentialsOrATrustedNetwork) {
  const SecurityOptions client_keys = {.api_keys_file = CreateFile("keys", "one\n")};
  EXPECT_ERROR(LoadSecurityConfig({}, {.client = "0.0.0.0:0"}), kInvalidArgument,
               "client port has no authentication; set `api_keys_file`");
  EXPECT_OK(LoadSecurityConfig(client_keys, {.client = "0.0.0.0:0"}));
  EXPECT_ERROR(LoadSecurityConfig(client_keys, {.control = "0.0.0.0:0"}), kInvalidArgument,
               "control port has no authentication; set `control_keys_file`");
  EXPECT_OK(LoadSecurityConfig({.trusted_network = true}, {"0.0.0.0:0", "0.0.0.0:0"}));
}

PortSecurity MakeKeySecurity(absl::string_view keys_text, const std::string& port_name = "client") {
  return {.port_name = port_name, .api_keys = {port_name, ParseApiKeys(keys_text, "keys").value()}};
}

TenantIdentity GetKeyTenant(absl::string_view keys_text, absl::string_view key,
                            const std::string& port_name = "client") {
  return Authenticator(MakeKeySecurity(keys_text, port_name))
      .AuthenticateTenant({absl::StrCat("Bearer ", key)})
      .value();
}

TEST(AuthenticationTest, PortWithoutCredentialsHasOneAnonymousTenant) {
  EXPECT_THAT(Authenticator().AuthenticateTenant({"Bearer one"}).value(),
              FieldsAre("", "anonymous", false));
}

TEST(AuthenticationTest, NamedTenantMayHaveSeveralKeys) {
  for (const char* key : {"one", "three"}) {
    EXPECT_THAT(GetKeyTenant("alice one\nbob two\nalice three", key),
                FieldsAre("client alice", "alice", true));
  }
}

TEST(AuthenticationTest, UnnamedTenantDependsOnlyOnItsKeyAndPort) {
  const TenantIdentity tenant = GetKeyTenant("one\ntwo", "one");
  // A literal, because the id is part of each block hash and must be stable across restarts.
  EXPECT_THAT(tenant, FieldsAre("client key:c6d0af6f55754232", "key:c6d0af6f55754232", false));
  EXPECT_THAT(tenant.id, Not(HasSubstr(ComputeSha256Hex("one").substr(0, 8))));
  EXPECT_EQ(GetKeyTenant("zero\ntwo\none", "one"), tenant);
  EXPECT_NE(GetKeyTenant("one\ntwo", "two").id, tenant.id);
  EXPECT_NE(GetKeyTenant("one", "one", "control").id, tenant.id);
}

TEST(AuthenticationTest, SchemeIsCaseInsensitiveAndSpacesAroundTheKeyAreIgnored) {
  EXPECT_OK(Authenticator(MakeKeySecurity("one")).AuthenticateTenant({"bEARER  one "}));
}

TEST(AuthenticationTest, RejectsAMissingOrUnknownKey) {
  const Authenticator authenticator(MakeKeySecurity("one\nalice two"));
  for (const char* header : {"", "one", "Basic one"}) {
    EXPECT_ERROR(authenticator.AuthenticateTenant({header}), kUnauthenticated,
                 "requires an API key");
  }
  for (const char* header :
       {"Bearer ", "Bearer on", "Bearer ONE", "Bearer alice", "Bearer alice two"}) {
    EXPECT_ERROR(authenticator.AuthenticateTenant({header}), kUnauthenticated, "not valid");
  }
}

TEST(AuthenticationTest, KeyDoesNotReplaceARequiredCertificate) {
  PortSecurity security = MakeKeySecurity("one");
  security.client_ca_pem = "ca";
  EXPECT_ERROR(Authenticator(security).AuthenticateTenant({"Bearer one"}), kUnauthenticated,
               "needs a client certificate");
}

TEST(AuthenticationTest, ReplacementRevokesAndAddsKeysAndKeepsIdentities) {
  Authenticator authenticator(MakeKeySecurity("one\ntwo"));
  const TenantIdentity tenant = authenticator.AuthenticateTenant({"Bearer two"}).value();
  authenticator.ReplaceCredentials(MakeKeySecurity("two\nthree"));
  EXPECT_ERROR(authenticator.AuthenticateTenant({"Bearer one"}), kUnauthenticated, "not valid");
  EXPECT_EQ(authenticator.AuthenticateTenant({"Bearer two"}).value(), tenant);
  EXPECT_OK(authenticator.AuthenticateTenant({"Bearer three"}));
}

}  // namespace
}  // namespace caravan
