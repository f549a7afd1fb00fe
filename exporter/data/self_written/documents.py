"""The kinds of document, each as a script that asks the model for text and returns token ids."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from exporter.data.self_written import openings
from exporter.data.self_written.generation import Request, Script
from exporter.data.self_written.languages import Language
from exporter.data.self_written.subjects import Subjects
from runtime_cpu.text.vocabulary import Message, Vocabulary

_PLACEHOLDER = "\ue000"
_SHORTEST_PAGE = 128
_TRIVIA_QUESTIONS = 6
_DRILL_QUESTIONS = 3
_DRILL_MEMBERS = 4
_SUMS_PER_CHAT = 5
_QUESTION_TOKENS = 14
_ANSWER_TOKENS = 28
_USER_TOKENS = 40
_REPLY_TOKENS = 200
_CHAT_TURNS = 4
_SHARE_PER_LANGUAGE = 0.015

# Pages are sampled almost as the model predicts them, to keep the rare words of real text. Answers are nearly greedy.
_PAGE_TEMPERATURE = 0.9
_USER_TEMPERATURE = 0.7
_REPLY_TEMPERATURE = 0.7
_QUESTION_TEMPERATURE = 0.6
_ANSWER_TEMPERATURE = 0.2

_QUESTION_END = re.compile(r"[?\n]")
_PLAIN_QUESTION_END = re.compile(r"[?\n,\[]|\b(?:following|these)\b")  # or a clause, a blank or multiple choice
_SENTENCE_END = re.compile(r"[^\s.]{3}[.!]\s|\S\s*\n")
_NON_ANSWER = re.compile(r"\bI(?:'| am\b| do)|\bAs an? (?:\w+ )?AI\b|:\s*\n")  # an apology, or the start of a list
_ANSWER_END = re.compile(f"{_SENTENCE_END.pattern}|{_NON_ANSWER.pattern}")
_LINE_END = re.compile(r"\S\s*\n")
_CODE_END = re.compile("```")
_DIRECT_ANSWERS = {"enable_thinking": False}

type Document = Script[list[int]]


@dataclass(frozen=True)
class Kind:
    name: str
    share: float
    """Of the tokens, relative to the other kinds."""
    write: Callable[[], Document]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


class Author:
    def __init__(
        self, vocabulary: Vocabulary, languages: Sequence[Language], length: int, chooser: random.Random
    ) -> None:
        self._vocabulary = vocabulary
        self._languages = languages
        self._length = length
        self._chooser = chooser
        self._subjects = Subjects(openings.CATEGORIES, vocabulary, chooser)
        self._computing = Subjects(openings.COMPUTING_CATEGORIES, vocabulary, chooser)
        self._asked: set[str] = set()
        self._page_end = vocabulary.encode("\n\n", add_special_tokens=False)

    def kinds(self) -> list[Kind]:
        """Those with short contexts come first, so that rows of similar lengths are neighbours in a batch."""
        subjects = self._subjects
        kinds = [
            Kind("trivia", 0.17, self._trivia),
            Kind("drill", 0.09, self._drill),
            Kind("sums", 0.015, self._sums),
            Kind("data", 0.025, lambda: self._code(openings.DATA, subjects)),
            Kind("code", 0.15, lambda: self._code(openings.CODE, self._computing)),
            Kind("article", 0.21, lambda: self._prose(openings.ARTICLES)),
            Kind("web page", 0.1, lambda: self._prose(openings.WEB_PAGES)),
            Kind("free page", 0.06, lambda: self._prose(openings.FREE_PAGES)),
            Kind("chat", 0.06, lambda: self._chat_about(openings.REQUESTS, subjects)),
            Kind("everyday chat", 0.08, lambda: self._chat_about(openings.EVERYDAY_REQUESTS, subjects)),
            Kind("coding chat", 0.02, lambda: self._chat_about(openings.CODING_REQUESTS, self._computing)),
            Kind("word problem", 0.02, self._word_problem),
        ]
        if self._languages:
            foreign = [opening for language in self._languages for opening in language.openings.split("|")]
            kinds.append(Kind("foreign", _SHARE_PER_LANGUAGE * len(self._languages), lambda: self._prose(foreign)))
        return kinds

    def chat_start(self) -> list[int]:
        """What every chat starts with, such as a system prompt. Its last token may merge with what follows."""
        return self._encode_open_turn([], "")[:-1]

    def _opening(self, templates: Sequence[str], subjects: Subjects) -> Script[str]:
        template = self._chooser.choice(templates)
        if "{" not in template:
            return template
        subject = yield from subjects.take()
        opening = template.format(subject)
        return opening[0].upper() + opening[1:]

    def _number(self) -> int:
        return self._chooser.randint(2, self._chooser.choice((10, 20, 100, 1000)))

    def _prose(self, templates: Sequence[str]) -> Document:
        opening = yield from self._opening(templates, self._subjects)
        return (yield from self._page(opening, None))

    def _code(self, templates: Sequence[str], subjects: Subjects) -> Document:
        """A chat model takes code for part of a reply, and would close the fence and explain it."""
        opening = yield from self._opening(templates, subjects)
        return (yield from self._page(opening, _CODE_END))

    def _page(self, opening: str, until: re.Pattern[str] | None) -> Document:
        prompt = self._vocabulary.encode(opening)
        tokens = self._chooser.randint(min(_SHORTEST_PAGE, self._length), self._length)
        text = yield Request(prompt, tokens, _PAGE_TEMPERATURE, until=until)
        return prompt + text + self._page_end if text else []

    def _trivia(self) -> Document:
        """The model sets the questions too. On a broad topic, they are about what it knows best."""
        topic = self._chooser.choice(self._chooser.choice((openings.FIELDS, openings.CATEGORIES)))
        request = self._chooser.choice(openings.TRIVIA_REQUESTS).format(topic)
        if self._vocabulary.chat_template:
            lead = self._render([{"role": "user", "content": request}], reply=True) + "Question:"
        else:
            lead = f"{request}\n\nQuestion:"
        questions = []
        for stem in self._chooser.sample(openings.TRIVIA_STEMS, _TRIVIA_QUESTIONS):
            question = yield from self._question(self._encode_rendered(f"{lead} {stem}"), stem)
            if question:
                questions.append(question)
        return (yield from self._short_answers(questions))

    def _drill(self) -> Document:
        """Questions about one member of a category are asked about others too, which saves writing more."""
        group = yield from self._subjects.take_group()
        if group is None:
            return []
        subject = self._chooser.choice(group.members)
        name = re.compile(rf"(?<!\w){re.escape(subject)}(?!\w)", re.IGNORECASE)
        page = openings.DRILL_HEADING.format(subject, group.category)
        questions = []
        for number in range(1, _DRILL_QUESTIONS + 1):
            stem = self._chooser.choice(openings.DRILL_STEMS)
            question = yield from self._question(self._vocabulary.encode(f"{page}\n{number}. {stem}"), stem)
            if not question:
                continue
            page += f"\n{number}. {question}"
            if name.search(question):
                members = self._chooser.sample(group.members, min(len(group.members), _DRILL_MEMBERS))
                questions += [member.join(name.split(question)) for member in members]
            else:
                questions.append(f"{subject}: {question}")
        self._chooser.shuffle(questions)
        return (yield from self._short_answers(questions))

    def _question(self, prompt: list[int], stem: str) -> Script[str | None]:
        """The prompt ends with the stem. None unless it is short, since a long one tends to have a false premise."""
        rest = yield Request(prompt, _QUESTION_TOKENS, _QUESTION_TEMPERATURE, until=_PLAIN_QUESTION_END, is_note=True)
        words, mark, _ = self._continued(stem, rest).partition("?")
        return words + mark if mark else None

    def _sums(self) -> Document:
        templates = self._chooser.choices(openings.SUMS, k=_SUMS_PER_CHAT)
        return self._short_answers([template.format(self._number(), self._number()) for template in templates])

    def _short_answers(self, questions: list[str]) -> Document:
        """Each is answered alone, in one sentence. They are then joined as one chat, which has one system prompt."""
        messages: list[Message] = []
        ids: list[int] = []
        for question in questions:
            if question.casefold() in self._asked or len(ids) >= self._length:
                continue
            self._asked.add(question.casefold())
            prompt = self._encode([{"role": "user", "content": question}], reply=True)
            reply = yield Request(
                prompt, _ANSWER_TOKENS, _ANSWER_TEMPERATURE, may_end=True, until=_ANSWER_END, written=len(ids)
            )
            answer = self._vocabulary.decode(reply)
            end = _SENTENCE_END.search(answer)
            if answer.strip() and not _NON_ANSWER.search(answer):
                messages += _exchange(question, (answer[: end.end()] if end else answer).strip())
                ids = self._encode(messages, reply=False)
        return ids

    def _word_problem(self) -> Document:
        return self._chat(self._chooser.choice(openings.WORD_PROBLEMS).format(self._number()), turns=1)

    def _chat_about(self, templates: Sequence[str], subjects: Subjects) -> Document:
        stem = yield from self._opening(templates, subjects)
        return (yield from self._chat(stem, _CHAT_TURNS))

    def _chat(self, stem: str, turns: int) -> Document:
        """The model plays both sides, and each of the user's turns starts from a stem."""
        messages: list[Message] = []
        ids: list[int] = []
        reply_end = None if self._vocabulary.chat_template else _LINE_END
        for _ in range(turns):
            prompt = self._encode_open_turn(messages, stem)
            if messages and len(prompt) + 2 * _USER_TOKENS > self._length:
                break
            rest = yield Request(
                prompt,
                _USER_TOKENS,
                _USER_TEMPERATURE,
                may_end=True,
                until=_QUESTION_END,
                is_note=True,
                written=len(ids),
            )
            question = self._continued(stem, rest).strip()
            prompt = self._encode([*messages, {"role": "user", "content": question}], reply=True)
            reply = yield Request(
                prompt, _REPLY_TOKENS, _REPLY_TEMPERATURE, may_end=True, until=reply_end, written=len(ids)
            )
            if not reply:
                break
            messages += _exchange(question, self._vocabulary.decode(reply).strip())
            stem = self._chooser.choice(openings.FOLLOW_UPS)
            ids = self._encode(messages, reply=False)
        return ids

    def _continued(self, stem: str, ids: list[int]) -> str:
        """Decoded together, since some tokenizers drop the space that a text starts with."""
        return self._vocabulary.decode(self._vocabulary.encode(stem, add_special_tokens=False) + ids)

    def _render(self, messages: list[Message], reply: bool) -> str:
        if self._vocabulary.chat_template:
            return self._vocabulary.render(messages, reply, _DIRECT_ANSWERS)
        labels = {"user": "Question", "assistant": "Answer"}
        lines = "".join(f"{labels[message['role']]}: {message['content']}\n" for message in messages)
        return lines + ("Answer:" if reply else "\n")

    def _encode(self, messages: list[Message], reply: bool) -> list[int]:
        return self._encode_rendered(self._render(messages, reply))

    def _encode_open_turn(self, messages: list[Message], stem: str) -> list[int]:
        """A chat that breaks off in the user's turn."""
        text = self._render([*messages, {"role": "user", "content": _PLACEHOLDER}], reply=True)
        return self._encode_rendered(text.rpartition(_PLACEHOLDER)[0] + stem)

    def _encode_rendered(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens=not self._vocabulary.chat_template)
