"""For tests that text from users stays text."""

import re

from markdown_it import MarkdownIt

HOSTILE = (
    "=1+1\t@octocat closes #1 GH-2 https://x.example/issues/3 </details><img src=x> a|b \\| ``` `c`\n"
    "::error::no\r\n# big [link](u) **bold** _it_ &#64;team <!--"
)


def tags(markdown):
    return re.findall(r"<(/?\w+|!--)", MarkdownIt("commonmark").enable("table").render(markdown))
