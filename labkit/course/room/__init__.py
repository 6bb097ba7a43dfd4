"""The room: learners' notes in a shared folder, and the instructor's page of them."""
