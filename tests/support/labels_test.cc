#include "tests/support/labels.h"

#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;

const std::vector<std::string> kTestNames = {"A.First", "A.FirstAgain", "B.First",
                                             "On/C.First/Small", "On/C.First/Large"};

std::vector<std::string> SelectTests(const std::vector<LabelDeclaration>& declarations,
                                     const LabelFilter& filter) {
  std::vector<std::string> selected_tests = kTestNames;
  for (const std::string& name : FindUnselectedTests(kTestNames, declarations, filter).value()) {
    std::erase(selected_tests, name);
  }
  return selected_tests;
}

TEST(LabelsTest, AnEmptyFilterSelectsEveryTest) {
  EXPECT_EQ(SelectTests({{"A", "First", "", {kSmokeLabel}}}, {}), kTestNames);
}

TEST(LabelsTest, ADeclarationMatchesATestASuiteOrAParameter) {
  const LabelFilter smoke = {.included = {"smoke"}};
  EXPECT_THAT(SelectTests({{"A", "First", "", {kSmokeLabel}}}, smoke), ElementsAre("A.First"));
  EXPECT_THAT(SelectTests({{"A", "", "", {kSmokeLabel}}}, smoke),
              ElementsAre("A.First", "A.FirstAgain"));
  EXPECT_THAT(SelectTests({{"C", "First", "", {kSmokeLabel}}}, smoke),
              ElementsAre("On/C.First/Small", "On/C.First/Large"));
  EXPECT_THAT(SelectTests({{"C", "", "Large", {kSmokeLabel}}}, smoke),
              ElementsAre("On/C.First/Large"));
}

TEST(LabelsTest, IncludedLabelsFormAUnionAndExclusionTakesPrecedence) {
  EXPECT_THAT(SelectTests({{"B", "", "", {kSmokeLabel}},
                           {"C", "First", "", {kEmulatedLabel}},
                           {"C", "", "Large", {kDefaultModelLabel}}},
                          {.included = {"smoke", "emulated"}, .excluded = {"default-model"}}),
              ElementsAre("B.First", "On/C.First/Small"));
}

TEST(LabelsTest, RejectsALabelThatNoTestHas) {
  EXPECT_ERROR(FindUnselectedTests(kTestNames, {}, {.included = {"smoke"}}), kInvalidArgument,
               "no test has the label 'smoke'");
  EXPECT_ERROR(FindUnselectedTests(kTestNames, {}, {.excluded = {"smoke"}}), kInvalidArgument,
               "no test has the label 'smoke'");
}

TEST(LabelsTest, RejectsADeclarationThatMatchesNoTest) {
  EXPECT_ERROR(FindUnselectedTests(kTestNames, {{"Renamed", "", "", {kSmokeLabel}}}, {}),
               kInvalidArgument, "suite 'Renamed'");
  EXPECT_ERROR(FindUnselectedTests(kTestNames, {{"C", "", "Medium", {kSmokeLabel}}}, {}),
               kInvalidArgument, "parameter 'Medium'");
}

// CMakeLists.txt also runs the program with a label that only this test has.
LABELED_TEST(LabelsTest, TheMacroRegistersItsTest, kSmokeLabel) {
  ASSERT_EQ(GetLabelDeclarations().size(), 1);
  EXPECT_EQ(GetLabelDeclarations()[0].test,
            testing::UnitTest::GetInstance()->current_test_info()->name());
}

}  // namespace
}  // namespace caravan
