"""Parses a shell script into a tree of commands, branches and loops. Words stay unexpanded.

The lexer is ours, since what is a keyword depends on its position. tree-sitter-bash would replace
it, but fails on a comment in backticks, which launch scripts put between their arguments.
"""

import re
from collections.abc import Iterator

from lark import Lark, Token, Tree, UnexpectedToken
from lark.parsers.lalr_interactive_parser import InteractiveParser

from rewards.base.errors import InputError

_GRAMMAR = r"""
    block: (chain | _separator)*
        | block (chain | _separator)+  // after a `}` or the like that closes nothing
    _separator: "\n" | ";" | "&"
    ?chain: statement | chain (AND | OR | PIPE | PIPE_BOTH) "\n"* statement
    ?statement: command
        | "if" if_arm ("elif" if_arm)* else_arm? "fi" -> if
        | "case" WORD "\n"* "in" (case_arm | "\n")* "esac" -> case
        | "for" WORD (WORD | _separator)* "do" block "done" -> for
        | (WHILE | UNTIL) block "do" block "done" -> while
        | "{" block "}"
        | "(" block ")" -> subshell
        | ("function" WORD "()"? | WORD "()") "\n"* statement -> function
    command: (WORD | array)+ | TEST (WORD | "\n")* END_TEST
    array: ARRAY (WORD | "\n")* ")"
    if_arm: block "then" block
    else_arm: "else" block
    case_arm: "("? (WORD | PIPE)+ ")" case_body
    case_body: block (";;" | fall_through)? -> block
    !fall_through: (";&" | ";;&") -> command

    AND: "&&"
    OR: "||"
    PIPE: "|"
    PIPE_BOTH: "|&"
    WHILE: "while"
    UNTIL: "until"
    TEST: "[["
    END_TEST: "]]"
    %declare WORD ARRAY
"""
_PARSER = Lark(_GRAMMAR, start="block", parser="lalr", propagate_positions=True)
_TERMINALS = {terminal.pattern.value: terminal.name for terminal in _PARSER.terminals}
_CLOSERS = ("then", "fi", "do", "done", "esac", "}", ")", "]]")


def _nested(opener: str, closer: str, depth: int = 6) -> str:
    """A regex for balanced brackets."""
    inner = f"|{_nested(opener, closer, depth - 1)}" if depth else ""
    return rf"\{opener}(?:[^{opener}{closer}]{inner})*+\{closer}"


_PARENTHESES = _nested("(", ")")
DOLLAR = rf"\$(?:{_PARENTHESES}|{_nested('{', '}')}|[A-Za-z_]\w*|[\d@*#?$!])|`[^`]*+`"
QUOTED = rf"""\$'(?:\\.|[^'\\])*+'|'[^']*+'|"(?:\\.|{DOLLAR}|[^"\\])*+\""""
_TOKEN = re.compile(
    r"(?P<BLANK>(?:[^\S\n]|\\\n)+|#[^\n]*)"
    r"""|(?P<HEREDOC><<-?[ \t]*\\?["']?(?P<end>[\w-]+)["']?)"""
    r"|(?P<ARRAY>\w++\+?=\()"
    rf"|(?P<WORD>(?:[<>]|(?=\(\()){_PARENTHESES}"
    rf"""|(?!\d+[<>])(?:{QUOTED}|{DOLLAR}|\\.?|[^\s;|&()<>'"\\])++)"""
    r"|(?P<REDIRECT>\d*&?[<>]+[&|]?)"
    r"|(?P<OPERATOR>;;&?|;&|&&|\|[|&]?|\( *\)|[;&()\n])",
    re.DOTALL,
)


def tokenize(text: str, line: int = 1) -> Iterator[Token]:
    """The script's tokens, without comments. A here-document's body is one token."""
    text = re.sub(r"\\[ \t]+\n", "\\\\\n", text)  # Spaces after a line's backslash are a typo.
    start, terminators = 0, list[str]()
    while start < len(text):
        if not (match := _TOKEN.match(text, start)):
            raise InputError(f"line {line} has a quote that is never closed.")
        end = match.end()
        if match["HEREDOC"]:
            terminators.append(match["end"])
        elif not match["BLANK"]:
            yield Token(str(match.lastgroup), match[0], line=line)
        while match[0] == "\n" and terminators:
            last = re.compile(rf"^[ \t]*{terminators.pop(0)}[ \t]*$", re.M).search(text, end)
            yield Token("HEREDOC", text[end : (end := last.end() if last else len(text))])
        start, line = end, line + text.count("\n", start, end)


def parse(text: str, line: int = 1) -> Tree:
    """The script's tree, without redirections. `line` is the number of its first line."""
    parser, previous = _PARSER.parse_interactive(""), ""
    try:
        for token in tokenize(text, line):
            is_target = previous == "REDIRECT" and token.type == "WORD"
            if token.type not in ("REDIRECT", "HEREDOC") and not is_target:
                _feed(parser, token, previous)
            previous = token.type
        return parser.feed_eof()
    except UnexpectedToken:
        opener = [one for one in parser.parser_state.value_stack if isinstance(one, Token)][-1]
        missing = [closer for closer in _CLOSERS if _TERMINALS[closer] in parser.accepts()]
        problem = f"has no `{missing[0]}`" if missing else "is incomplete"
        raise InputError(f"what begins on line {opener.line} {problem}.") from None


def _feed(parser: InteractiveParser, token: Token, previous: str) -> None:
    """Feeds a token as a keyword or an operator where it is one, and else as a plain word."""
    is_in_command = previous == "WORD" and "AND" in parser.choices()
    if not (is_in_command and token.type == "WORD"):  # as in `echo done`
        token.type = _TERMINALS.get(token.replace(" ", ""), token.type)
    try:
        parser.feed_token(token)
    except UnexpectedToken:  # as with `&&` inside `[[`
        token.type = "WORD"
        parser.feed_token(token)
