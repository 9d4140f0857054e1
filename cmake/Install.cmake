# Libraries in a prefix of the user's, or of a module, are found again without LD_LIBRARY_PATH.
set_target_properties(llmtrain PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS llmtrain DESTINATION bin)

# share/llmtrain is laid out like the project, so its scripts work unchanged wherever it is moved.
set(shared share/llmtrain)
install(DIRECTORY docs inputs jobs requirements DESTINATION ${shared} USE_SOURCE_PERMISSIONS)
install(FILES README.md CHANGELOG.md DESTINATION ${shared})
install(PROGRAMS scripts/convert.py scripts/fetch.py scripts/render_chat.py scripts/report.py
                 scripts/sample-text.sh DESTINATION ${shared}/scripts)
install(FILES scripts/chat_template.py scripts/common.sh scripts/conversations.py
              scripts/project.py scripts/unpack_novels.py DESTINATION ${shared}/scripts)
install(DIRECTORY scripts/converting scripts/reporting DESTINATION ${shared}/scripts
        PATTERN __pycache__ EXCLUDE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/link)
file(CREATE_LINK ../../../bin/llmtrain ${PROJECT_BINARY_DIR}/link/llmtrain SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/link/llmtrain DESTINATION ${shared}/build)
install(FILES scripts/completion.bash DESTINATION share/bash-completion/completions RENAME llmtrain)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME llmtrain-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
