"""Problems and labelled completions: reading them from files, and holding questions out."""

from cooper_rl.data.problems import Problem, load_examples, load_problems, read, report_dropped
from cooper_rl.data.splits import split_by_question, without_questions_of
