"""The words that documents start from. {} stands for a subject, which the model supplies: none of these states or asks
a particular fact."""


def _options(text: str) -> tuple[str, ...]:
    return tuple(text.split("|"))


CATEGORIES = _options(
    "countries|cities|islands|rivers|mountains|landmarks|regions|languages|religions|holidays|empires|battles|"
    "historical events|monarchs|political leaders|explorers|scientists|inventors|philosophers|writers|painters|"
    "composers|singers|bands|actors|athletes|novels|plays|films|television series|video games|albums|myths|sports|"
    "sports teams|companies|universities|organizations|ships|aircraft|vehicles|inventions|tools|musical instruments|"
    "mammals|birds|sea creatures|insects|plants|foods|drinks|diseases|parts of the body|materials|chemicals|"
    "objects in space|natural phenomena|concepts in physics|concepts in biology|concepts in mathematics|"
    "concepts in economics|legal terms|professions|hobbies|household items|school subjects|social issues|technologies"
)
COMPUTING_CATEGORIES = _options(
    "algorithms|data structures|Python modules|software libraries|file formats|network protocols|design patterns|"
    "string operations|command-line tools|database operations|numerical methods|operating system services|"
    "parts of a compiler|user interface components"
)
LIST = "Here is a list of twenty {}:\n\n-"
RENOWN = _options("well-known|famous|important")
RELATIONS = _options("topics related to {}|names associated with {}|things similar to {}")

FIELDS = _options(
    "geography|history|science|literature|art|music|nature|animals|space|the human body|food|sport|language|"
    "everyday life|units of measurement|the world"
)
TRIVIA_REQUESTS = _options(
    "Ask me a simple general knowledge question about {}.|Write a short, easy trivia question about {}."
)
TRIVIA_STEMS = _options("What|What is|What is the|What is the|Which|Who|Where|When|How many|In which")
DRILL_HEADING = "Here are some simple questions about {}, one of the best-known {}:\n"
DRILL_STEMS = _options("What is the|What is the|What is the|What|Who|Where")

REQUESTS = _options(
    "Tell me about {}|Explain {}|Write a short story about {}|Write a poem about {}|I'm curious about {}. What|"
    "I'm writing an essay on {}. Can you|I have a question about {}. Why|Compare {} and|Give me three facts about {}|"
    "I've been reading about {}, and|Describe {} in|Hi! I'm interested in {}. How"
)
EVERYDAY_REQUESTS = _options(
    "How do I|How can I|What is the best way to|Can you help me|Could you suggest|I need|I'm planning|I'm trying to|"
    'Should I|Write an email to|Give me some tips for|List|Rewrite this sentence: "|Summarize this: The|Hi|Hello|'
    "My|Why do|What are some|Translate"
)
CODING_REQUESTS = _options(
    "Write a Python function for {} that|Show me an example of {} in|My code for {} fails when|"
    "Write a program that uses {} to"
)
FOLLOW_UPS = _options("What about|Why|How|Can you|Thanks! What|That makes sense. But|Could you also|Is|What if|Which")

# Many models make their first token an attention sink and forget what it said, so no subject is named only there.
ARTICLES = _options(
    "{0}\n\n{0} is|{0}\n\n{0} was|{0}\n\nFrom the free encyclopedia\n\n{0} (|Encyclopedia: {0}\n\n{0}|"
    "Article: {0}\n\nHistory\n\nIn|Article: {0}\n\nBackground\n\nThe|Article: {0}\n\nDescription\n\nThe|"
    "Article: {0}\n\nReception and legacy\n\n|The early years of {0}\n\n|The history of {0}\n\nOn|"
    "From the encyclopedia article on {0}:\n\nBy the end of|The development of {0}\n\nAfter"
)
WEB_PAGES = _options(
    "Latest news: {}\n\nOfficials said|Review: {}\n\nI|My thoughts on {}\n\nLast week|Blog: {}\n\nPosted on|"
    "Re: {}\n\nI have|A beginner's guide to {}\n\n|Shop: {}\n\nThis|Press release: {}\n\n|"
    'Interview: {}\n\n"|Abstract\n\nWe study {}|Join us for {}|Opinion: {}\n\nIt'
)
FREE_PAGES = _options(
    "Welcome to|At our|We are|If you|When I|I have|Last week,|According to|A new|The company|The team|Police said|"
    "She was|He had|Once upon a|Chapter 1|Ingredients:|Looking for|Thank you|It was|This is|Please note|On Saturday"
)

CODE = _options(
    '"""{}.\n\nThis module|"""Utilities for {}."""\n\nimport|# {}\nimport os\nimport sys\n|# {}\n\nclass|# {}\ndef|'
    "# {}\nfrom|# Tests for {}\nimport unittest\n|# {}\n\n    def __init__(self,|# {}\n\n    def _|"
    "# {}\n        if not self.|/* {} */\n#include <|/* {} */\nstatic int|// {}\nfunction|// {}\nexport|"
    "// {}\npublic class|// {}\npackage main\n|// {}\nuse std::|#!/bin/bash\n# {}\n|-- {}\nCREATE TABLE|"
    "<!-- {} -->\n<div"
)
DATA = _options(
    '{{\n  "name": "{}",\n  "|[{{"id": 1, "title": "{}", "|{{"query": "{}", "results": [{{"|'
    "# {}\nversion: 1\nsettings:\n |Table: {}\n\nYear,|Timeline of {}\n\n1"
)
SUMS = _options("What is {} + {}?|What is {} - {}?|What is {} times {}?|What is {} plus {}?|{} * {} =")
WORD_PROBLEMS = _options(
    "A shop sells {}|A train travels {}|A class has {}|If I have {}|A rectangle is {}|Solve for x: {}|"
    "Convert {}|Calculate {}% of|Find the average of {},"
)
